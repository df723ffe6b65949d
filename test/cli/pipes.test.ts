import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { startCli } from "../support/cli.ts";
import { describeWith, useScratch } from "../support/needs.ts";

describeWith([], "a reader that has gone, as head soon does", () => {
  const scratch = useScratch();

  it.each(["--help", "--version", "prepare --help", "usage .", "serve --check --config config.yaml"])(
    "is no error to %s",
    async (line) => {
      const cwd = scratch().dir();
      writeFileSync(join(cwd, "config.yaml"), "logLevel: warn\n");
      const { child, finished } = startCli(line.split(" "), { cwd });
      child.stdout.destroy();
      const { status, stderr } = await finished;
      expect({ status, stderr }).toEqual({ status: 0, stderr: "" });
    },
  );
});
