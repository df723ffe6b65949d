import { execFile } from "node:child_process";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, it } from "vitest";
import { routes } from "../support/engine.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { projectRoot } from "../support/run.ts";

const execute = promisify(execFile);
const native = join(projectRoot, "native");
const filesIn = (...folders) =>
  folders.flatMap((folder) => readdirSync(join(native, folder)).map((name) => `${folder}/${name}`));
const core = filesIn("walk", "ops", "test");
const coreText = core.map((file) => readFileSync(join(native, file), "utf8")).join("");
const isUsedByCore = (file) => coreText.includes(`#include "${file.replace(/\.cc$/, ".h")}"`);
const sources = [...filesIn("sys").filter(isUsedByCore), ...core].filter((file) => file.endsWith(".cc"));
const testCount = coreText.match(/^TEST\(/gm).length;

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

      for (const route of ["this kernel", "no fchmodat2, openat2 or unshare"]) {
        // Older sanitizer runtimes cannot place their shadow memory under a newer kernel's address randomisation.
        const { stdout, stderr } = await execute("setarch", [
          "-R",
          ...routes[route](),
          binary,
          scratch().dir(),
        ]).catch((failure) => {
          throw new Error(`with ${route}:\n${failure.stdout}${failure.stderr}`);
        });
        expect(stderr).toBe("");
        expect(stdout.match(/^ok /gm)).toHaveLength(testCount);
      }
    },
  );
});
