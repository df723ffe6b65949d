import { execFile } from "node:child_process";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, it } from "vitest";
import { routes } from "../support/engine.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { projectRoot } from "../support/run.ts";

const execute = promisify(execFile);
const native = join(projectRoot, "native");
const filesIn = (...folders) =>
  folders.flatMap((folder) =>
    readdirSync(join(native, folder), { recursive: true })
      .filter((name) => /\.(cc|h)$/.test(name))
      .map((name) => `${folder}/${name}`),
  );
const core = filesIn("walk", "ops", "test");
const textOf = (files) => files.map((file) => readFileSync(join(native, file), "utf8")).join("");

/** `files`, after the parts of sys/ that they include, directly or through each other. */
function withWhatTheyUse(files) {
  const text = textOf(files);
  const isUsed = (file) => text.includes(`#include "${file.replace(/\.cc$/, ".h")}"`);
  const more = filesIn("sys").filter((file) => isUsed(file) && !files.includes(file));
  return more.length > 0 ? withWhatTheyUse([...more, ...files]) : files;
}

const sources = withWhatTheyUse(core).filter((file) => file.endsWith(".cc"));
const testCount = textOf(core).match(/^TEST\(/gm).length;

describeWith([program("g++", "setarch")], "the native core", () => {
  const scratch = useScratch();

  it.each(["address,undefined", "thread"])(
    "passes its tests under -fsanitize=%s",
    { timeout: 900_000 },
    async (sanitizers) => {
      const binary = join(scratch().dir(), "core-tests");
      // As one translation unit, the standard headers are compiled once rather than thirty times.
      const includes = sources.flatMap((file) => ["-include", file]);
      const flags = [
        "-std=gnu++20",
        "-g1",
        "-D_GLIBCXX_ASSERTIONS",
        `-fsanitize=${sanitizers}`,
        "-fno-sanitize-recover=all",
      ];
      await execute("g++", [
        ...flags,
        "-w",
        "-I",
        native,
        ...includes,
        "-x",
        "c++",
        "/dev/null",
        "-o",
        binary,
      ]);

      for (const [route, type] of [
        ["this kernel", "ext4"],
        ["no fchmodat2, openat2 or unshare", "xfs"],
      ] as const) {
        // On a filesystem of their own, the tests also reach the inode scans.
        const directory = disk(type)() === undefined ? mountDisk(scratch(), type) : scratch().dir();
        // Older sanitizer runtimes cannot place their shadow memory under a newer kernel's address randomisation.
        const { stdout, stderr } = await execute("setarch", [
          "-R",
          ...routes[route](),
          binary,
          directory,
        ]).catch((failure) => {
          throw new Error(`with ${route}:\n${failure.stdout}${failure.stderr}`);
        });
        expect(stderr).toBe("");
        expect(stdout.match(/^ok /gm)).toHaveLength(testCount);
      }
    },
  );
});
