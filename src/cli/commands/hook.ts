import type { Command } from "commander";
import { isReady, runHook } from "../../hook/run.ts";
import { Refusal } from "../../util/errors.ts";
import { type CommonFlags, printResult, socketOf, withCommonFlags } from "../common.ts";
import { describePrepare } from "../text/results.ts";

const details = `
An OCI runtime runs this as a createRuntime hook, with the container's state on
standard input. The label is the container's mount label. A failure stops the
container.

Annotations:
  volready/mounts   container paths of the writable bind mounts to prepare
  volready/group    the numeric group to give them

Example, with hooks.d/volready.json installed:
  podman run -v /srv/volumes/db:/data --annotation volready/mounts=/data \\
    --annotation volready/group=2000 IMAGE`;

export function register(program: Command): void {
  withCommonFlags(program.command("hook"))
    .description("prepare a container's bind mounts, as an OCI runtime hook")
    .addHelpText("after", details)
    .action(async (flags: CommonFlags) => {
      if (process.stdin.isTTY) {
        throw new Refusal("invalid-request", "hook reads a container's state on standard input", {
          remedy: "see --help",
        });
      }
      const results = await runHook(socketOf(flags), process.stdin);
      if (flags.json) printResult(flags, { results }, "");
      const failed = results.find((result) => !isReady(result));
      if (!failed) return;
      // Runtimes put a hook's standard error into their own message.
      process.stderr.write(`volready: ${describePrepare(failed)}\n`);
      process.exitCode = 1;
    });
}
