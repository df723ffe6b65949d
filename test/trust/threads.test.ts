import { expect, it } from "vitest";
import { stateDirOf } from "../support/engine.ts";
import { describeWith, program, root, useScratch } from "../support/needs.ts";
import { notPreparedFor } from "../support/oracle.ts";
import { projectRoot, run, shell } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";

const user = 54_322;

// The limit on processes does not bind root, so it takes hold at setuid, once Node has its own threads.
const script = `
  const [library, path, stateDir, spare] = process.argv.slice(1);
  const { prepare, usage } = require(library);
  (async () => {
    await usage({ path });
    await fs.promises.stat(path);
    const most = spare === "0" ? 1 : fs.readdirSync("/proc/self/task").length + Number(spare);
    child_process.execFileSync("prlimit", ["--pid=" + process.pid, "--nproc=" + most]);
    process.setgid(${user});
    process.setuid(${user});
    const answer = await prepare({ path, group: ${user} }, { stateDir, threads: 64 }).catch((error) => ({ cause: error.message }));
    console.log(JSON.stringify(answer));
  })();`;

describeWith([root, program("prlimit")], "a node that has run out of threads", () => {
  const scratch = useScratch();

  function prepareWith(spareThreads) {
    const tree = scratch().dir();
    fillTree(tree, 10, 100);
    shell(scratch().path, `chown -R ${user} .`);
    const args = [`${projectRoot}/dist/index.cjs`, tree, stateDirOf(scratch()), `${spareThreads}`];
    return { tree, answer: JSON.parse(run(process.execPath, "-e", script, ...args)) };
  }

  it("is told so when there is none", () => {
    const { answer } = prepareWith(0);
    expect(answer.cause).toMatch(/thread/);
  });

  it("gets the work done with a few", () => {
    const { tree, answer } = prepareWith(4);
    expect(answer).toMatchObject({ state: "done", changed: 1011 });
    expect(notPreparedFor(tree, user)).toEqual([]);
  });
});
