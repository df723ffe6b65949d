import { expect, it } from "vitest";
import { daemonIn, smallTree } from "../daemon/setup.ts";
import { mountFuse } from "../support/fuse.ts";
import { describeWith, fuse, useScratch } from "../support/needs.ts";
import { shell } from "../support/run.ts";

describeWith([fuse], "a prefix of allowedPaths that crosses a hung mount", () => {
  const scratch = useScratch();

  it("fails only the jobs below it, and keeps the daemon neither from starting nor from ending", async () => {
    const mount = await mountFuse(scratch(), { cacheSeconds: 0 });
    shell(mount.backing, "mkdir -p volumes/v{0..19}");
    const healthy = scratch().dir();

    await mount.whileFrozen(async () => {
      const daemon = await daemonIn(scratch(), { allowedPaths: [`${mount.path}/volumes/*`, `${healthy}/*`] });
      const prepare = async (path) => (await daemon.call("POST", "/v1/prepare", { path, group: 2000 })).body;
      const prepareHealthy = async () => (await prepare(smallTree(scratch(), healthy).path)).state;

      // More than libuv has threads.
      const stuck = Array.from({ length: 20 }, (_, n) => prepare(`${mount.path}/volumes/v${n}`));
      expect(await prepareHealthy()).toBe("done");
      expect(new Set((await Promise.all(stuck)).map(({ error }) => error?.code))).toEqual(new Set(["busy"]));
      expect(await prepareHealthy()).toBe("done");
      expect(await daemon.kill("SIGTERM")).toEqual({ code: 0, signal: null });
    });
  });
});
