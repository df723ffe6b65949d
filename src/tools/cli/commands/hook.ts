import type { Command } from "commander";
import { isReady, runHook } from "../../../adapters/hook/run.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import { type CommonFlags, printResult, socketOf, withCommonFlags } from "../common.ts";
import { describePrepare } from "../text/results.ts";

const details = `
An OCI runtime runs this as a createRuntime hook, with the container's state on
standard input. The label is the container's mount label. A failure stops the
container.

Annotations:
  volready/mounts   container paths of the writable bind mounts to prepare,
                    with colons or commas between them
  volready/group    the numeric group to give them
  volready/owner    the numeric owner to give them
  volready/modes    as prepare's --modes
  volready/policy   as prepare's --policy

Example, with the hook's directory among podman's hooks_dir:
  podman run -v /srv/volumes/db:/data --annotation volready/mounts=/data \\
    --annotation volready/group=2000 IMAGE`;

export function register(program: Command): void {
  withCommonFlags(program.command("hook"))
    .description("prepare a container's bind mounts, as an OCI runtime hook")
    .option("--kubernetes", "also act for pods; any pod's author may then ask for it")
    .addHelpText("after", details)
    .action(async (flags: CommonFlags & { kubernetes?: boolean }) => {
      if (process.stdin.isTTY) {
        throw new Refusal("invalid-request", "hook reads a container's state on standard input", {
          remedy: "see --help",
        });
      }
      const results = await runHook({ socket: socketOf(flags), kubernetes: flags.kubernetes }, process.stdin);
      if (flags.json) printResult(flags, { results }, "");
      const failed = results.find((result) => !isReady(result));
      if (!failed) return;
      // Runtimes put a hook's standard error into their own message.
      process.stderr.write(`volready: ${describePrepare(failed)}\n`);
      process.exitCode = 1;
    });
}
