import { expect, it } from "vitest";
import { check, prepare, usage } from "../../src/index.ts";
import { openFilesOf } from "../daemon/setup.ts";
import { stateDirOf, treesOn } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { unmount } from "../support/mounts.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { until } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";

const group = process.getgid();

const descriptorsBelow = (path) => openFilesOf(process.pid).filter((file) => file.startsWith(path));

describeWith([program("getfattr")], "the library", () => {
  const scratch = useScratch();
  const newTree = treesOn(scratch);

  it.each([
    [{ group: -1 }, "invalid-request"],
    [{ group, recursive: true }, "invalid-request"],
    [{ group, exclude: "dir" }, "invalid-request"],
    [{ group, path: "/no/such/volume" }, "not-found"],
    [{ group, path: "nul\0byte" }, "invalid-request"],
  ])("rejects %j as %s", async (fields, code) => {
    await expect(prepare({ path: newTree(), ...fields })).rejects.toMatchObject({ name: "Refusal", code });
  });

  it.each([0, -1, 1.5, Number.NaN, 1e9])("rejects %d threads", async (threads) => {
    await expect(usage({ path: newTree() }, { threads })).rejects.toMatchObject({ code: "invalid-request" });
  });

  it("writes nothing under a signal that is aborted already", async () => {
    const path = newTree("touch file");
    const before = snapshot(path);
    const result = await prepare(
      { path, group },
      { signal: AbortSignal.abort(), stateDir: stateDirOf(scratch()) },
    );
    expect(result.state).toBe("cancelled");
    expect(touchedBetween(before, snapshot(path))).toEqual([]);
  });

  it("runs many walks at once, and keeps no descriptor", async () => {
    const paths = Array.from({ length: 24 }, () => newTree());
    const names = paths.map((path, index) => fillTree(path, index, 10));
    const results = await Promise.all(
      paths.map((path) => prepare({ path, group }, { stateDir: stateDirOf(scratch()) })),
    );
    expect(results.map((result) => result.changed)).toEqual(names);
    expect(paths.flatMap((path) => notPreparedFor(path, group))).toEqual([]);
    expect(descriptorsBelow(scratch().path)).toEqual([]);
  });
});

describeWith([fuse], "the library on slow storage", () => {
  const scratch = useScratch();

  async function slowVolume() {
    const mount = await mountFuse(scratch(), { delayMicroseconds: 20_000 });
    return { mount, path: mount.path, names: fillTree(mount.backing, 4, 500) };
  }

  it.each([prepare, check])(
    "reports progress, stops on abort, and lets go of the mount (%#)",
    async (operation) => {
      const { path, names } = await slowVolume();
      const abort = new AbortController();
      const seen = [];
      const onProgress = ({ scanned }) => {
        if (scanned > 1 && seen.push(scanned) === 3) abort.abort();
      };
      const result = await operation({ path, group: 2000 }, { signal: abort.signal, onProgress, threads: 2 });
      expect(result.state).toBe("cancelled");
      expect(result.scanned).toBeLessThan(names);
      expect(seen).toEqual(seen.toSorted((one, other) => one - other));
      unmount(path);
    },
  );

  it("gives no figure for a usage walk that was stopped", async () => {
    const { path } = await slowVolume();
    const abort = new AbortController();
    await expect(
      usage({ path }, { signal: abort.signal, onProgress: () => abort.abort(), threads: 2 }),
    ).rejects.toThrow();
    unmount(path);
  });

  it("stops the walk and rejects when the progress callback throws", async () => {
    const { path } = await slowVolume();
    const onProgress = () => {
      throw new Error("from the callback");
    };
    await expect(prepare({ path, group: 2000 }, { onProgress, threads: 2 })).rejects.toThrow(
      "from the callback",
    );
    unmount(path);
  });

  it("serves other trees while more mounts hang than libuv has threads", async () => {
    const mount = await mountFuse(scratch(), { cacheSeconds: 0 });
    fillTree(mount.backing, 8, 1);
    await mount.inject({ ops: ["lookup"], error: "hang" });
    const stuck = Array.from({ length: 8 }, (_, index) =>
      prepare({ path: `${mount.path}/d${index}`, group: 2000 }),
    );
    await until("all hang", async () => (await mount.stats()).hanging === 8);
    const healthy = await prepare({ path: scratch().dir(), group: 2000 }).finally(mount.clear);
    expect(healthy.state).toBe("done");
    expect((await Promise.all(stuck)).map((result) => result.state)).toEqual(Array(8).fill("done"));
  });
});
