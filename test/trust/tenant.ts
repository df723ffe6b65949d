import { spawn } from "node:child_process";
import { copyFileSync, existsSync } from "node:fs";
import { createInterface } from "node:readline";
import { compiledTool } from "../support/tools.ts";

/** Runs `body` while another process repeats `steps` (see tools/tenant.cc) in `directory`. */
export async function whileTenantRuns(directory, steps, body, prefix = []) {
  // A copy, since the checkout may lie where another user cannot read.
  if (!existsSync(`${directory}/tenant`)) copyFileSync(compiledTool("tenant"), `${directory}/tenant`);
  const [command, ...args] = [...prefix, "./tenant"];
  const tenant = spawn(command, args, { cwd: directory, stdio: ["pipe", "pipe", "inherit"] });
  const lines = createInterface(tenant.stdout)[Symbol.asyncIterator]();
  tenant.stdin.write(`${steps.join("\n")}\n\n`);
  await lines.next();
  let succeeded = 0;
  try {
    await body();
  } finally {
    tenant.stdin.end();
    succeeded = Number((await lines.next()).value);
  }
  if (!(succeeded > 0)) throw new Error("the tenant did nothing, so nothing was raced");
}
