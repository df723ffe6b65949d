import { expect, it } from "vitest";
import { asUser, commands, treesOn } from "../support/engine.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { du, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { projectRoot, shell } from "../support/run.ts";

// Root plays an ordinary user; anyone else is one already.
const isRoot = process.getuid() === 0;
const [uid, gid] = isRoot ? [4321, 4400] : [process.getuid(), process.getgid()];

describeWith([program("getfattr", "setpriv")], "an unprivileged user", () => {
  const scratch = useScratch();
  const anyTree = treesOn(scratch);
  const newTree = (script) => anyTree(`${script}; chown -hR ${uid} .`);
  let home: string | undefined;
  const { prepare, check, usage } = commands(scratch, () => {
    // The checkout may lie where that user cannot read.
    home ??= newTree(`mkdir -p build/Release node_modules; cp -r ${projectRoot}/{dist,package.json} .
      cp ${projectRoot}/build/Release/*.node build/Release; cp -rL ${projectRoot}/node_modules/node-gyp-build node_modules`);
    return {
      prefix: isRoot ? asUser(uid, gid) : [],
      program: `${home}/dist/cli.cjs`,
      cwd: home,
      stateDir: undefined,
      env: { HOME: home, XDG_STATE_HOME: undefined, VOLREADY_STATE_DIR: undefined },
    };
  });

  it("prepares, checks and measures their own files, with no set-up", async () => {
    const tree = newTree("mkdir dir; echo data > dir/file; ln dir/file again; ln -s dir link");
    expect((await check(tree, "--group", gid)).status).toBe(1);
    expect((await prepare(tree, "--group", gid)).json).toMatchObject({ state: "done", mark: "state-dir" });
    expect(notPreparedFor(tree, gid)).toEqual([]);
    expect((await prepare(tree, "--group", gid)).json.state).toBe("skipped");
    expect((await usage(tree)).json).toMatchObject({ method: "walk", ...du(tree) });
  });

  it.each([
    ["--group", 54321],
    ["--owner", 54321],
  ])("is refused %s %d at once", async (...wish) => {
    const tree = newTree("touch file");
    const before = snapshot(tree);
    const result = await prepare(tree, ...wish);
    expect([result.status, result.json.error?.message]).toEqual([
      2,
      expect.stringMatching(/root|privilege|CAP_/),
    ]);
    expect(touchedBetween(before, snapshot(tree))).toEqual([]);
  });

  it("is told of a directory that they cannot read, and gets no clean verdict", async () => {
    const tree = newTree("mkdir closed; touch closed/file");
    await prepare(tree, "--group", gid, "--modes", "keep");
    shell(tree, "chmod 0 closed");
    for (const result of [await usage(tree), await check(tree, "--group", gid, "--modes", "keep")]) {
      expect(result.status).toBe(1);
      expect(result.json.failures).toMatchObject([{ path: "closed", code: "EACCES" }]);
    }
    const refused = await usage(`${tree}/closed/file`);
    expect([refused.status, refused.json.error.message]).toEqual([
      2,
      expect.stringMatching(/permission|EACCES/i),
    ]);
  });
});
