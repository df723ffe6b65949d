import { statSync } from "node:fs";
import { expect, it } from "vitest";
import { describeWith, useScratch } from "../support/needs.ts";
import { notPreparedFor } from "../support/oracle.ts";
import { projectRoot } from "../support/run.ts";
import { bash } from "./release.ts";

describeWith([], "scripts/run", () => {
  const scratch = useScratch();
  const run = (directory: string, args: string) =>
    bash(
      directory,
      `unset SUDO_GID; VOLREADY_STATE_DIR=${scratch().dir()} '${projectRoot}/scripts/run' ${args}`,
    );
  const ownGroup = Number(process.getgid?.());

  it("gives a relative directory the caller's group when there is no wish, and says so", async () => {
    const home = scratch().dir();
    await bash(home, "mkdir -p 'my data/sub'; touch 'my data/sub/file'");
    expect(await run(home, "'my data' 2>&1")).toContain(`--group ${ownGroup}`);
    expect(notPreparedFor(`${home}/my data`, ownGroup)).toEqual([]);
  });

  it("passes wishes on, and leaves standard output to the result", async () => {
    const tree = scratch().dir();
    const result = JSON.parse(await run("/", `${tree} --group=${ownGroup} --modes keep --json`));
    expect(result).toMatchObject({ path: tree, failed: 0 });
    expect(statSync(tree).mode & 0o7777).toBe(0o755);
  });

  it("passes a refusal's exit status on", async () => {
    expect(await run(scratch().dir(), "missing || echo $?")).toBe("2\n");
  });

  it("shows a first pass and then a skip on a scratch tree, which it removes", async () => {
    const temporary = scratch().dir();
    const shown = await bash("/", `TMPDIR=${temporary} '${projectRoot}/scripts/run'`);
    const [, first, second] = shown.split("$ volready ");
    expect(first).not.toMatch(/skip/i);
    expect(second).toMatch(/skip/i);
    expect(await bash(temporary, "find . -name 'volready-demo*'")).toBe("");
  });
});
