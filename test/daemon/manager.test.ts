// What the CSI proxy relies on, and no route reaches.
import { pino } from "pino";
import { expect, it } from "vitest";
import { createServices } from "../../src/core/services/services.ts";
import { parseConfig } from "../../src/platform/config/parse.ts";
import { startCli } from "../support/cli.ts";
import { unmount } from "../support/mounts.ts";
import { describeWith, fuse, useScratch } from "../support/needs.ts";
import { notPreparedFor } from "../support/oracle.ts";
import { until } from "../support/run.ts";
import { heldTree, slowTree } from "./setup.ts";

describeWith([fuse], "the job manager", () => {
  const scratch = useScratch();

  function manager() {
    const config = parseConfig(`stateDir: ${scratch().dir()}\nthreads: 2\nallowedPaths: []`, "test");
    const { jobs, walks } = createServices(config, pino({ level: "silent" }));
    const submit = (path: string, group: number) =>
      walks.submit({
        kind: "prepare",
        request: { path, group },
        caller: { door: "csi" },
        waitForConflicts: true,
      });
    return { jobs, submit };
  }

  it("runs a queued job after the one in its way, and lets a retry join it meanwhile", async () => {
    const { submit } = manager();
    const tree = await heldTree(scratch());
    const first = await submit(tree.path, 2000);
    await tree.untilHanging();
    const second = await submit(tree.path, 3000);
    expect(second.snapshot().state).toBe("queued");
    expect(await submit(tree.path, 3000)).toBe(second);

    await tree.clear();
    expect([(await first.finished).state, (await second.finished).state]).toEqual(["done", "done"]);
    expect(notPreparedFor(tree.backing, 3000)).toEqual([]);
  });

  it("waits for a writer in another process", async () => {
    const tree = await heldTree(scratch());
    const writer = startCli(["prepare", tree.path, "--group", 2000]);
    await tree.untilHanging();
    const job = await manager().submit(tree.path, 3000);
    await until("it is queued", () => job.snapshot().state === "queued");

    await tree.clear();
    expect((await writer.finished).status).toBe(0);
    expect((await job.finished).state).toBe("done");
    expect(notPreparedFor(tree.backing, 3000)).toEqual([]);
  });

  it("releases running and queued jobs at or below a path, and no others", async () => {
    const { jobs, submit } = manager();
    const [tree, other] = [await slowTree(scratch()), await slowTree(scratch())];
    const running = await submit(`${tree.path}/d0`, 2000);
    await until("it walks", () => running.progress().changed > 0);
    const queued = await submit(tree.path, 3000);
    const bystander = await submit(other.path, 2000);

    await jobs.releasePath(other.path.slice(0, -1));
    await jobs.releasePath(`${tree.path}/`);
    unmount(tree.path);
    expect([running, queued, bystander].map((job) => job.snapshot().state)).toEqual([
      "cancelled",
      "cancelled",
      "running",
    ]);
    await jobs.stop();
    unmount(other.path);
    await expect(submit(other.path, 1)).rejects.toMatchObject({ code: "unavailable" });
  });
});
