import type { Command } from "commander";
import { listVolumes, track, untrack } from "../../../platform/client/volumes.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import { quote } from "../../../platform/util/escape.ts";
import { type CommonFlags, printResult, socketOf, withCommonFlags } from "../common.ts";
import { describeTracked, describeUntracked, volumeTable } from "../text/volumes.ts";

interface TrackFlags extends CommonFlags {
  name?: string;
  limitBytes?: string;
  limitInodes?: string;
}

const trackExamples = `
Examples:
  volready track /srv/volumes/db
  volready track /srv/volumes/db --name db --limit-bytes 10Gi
  volready track /srv/volumes/db --limit-bytes 0   removes that limit alone`;

function inodeCount(text: string | undefined): number | undefined {
  if (text === undefined || /^\d{1,15}$/.test(text)) return text === undefined ? undefined : Number(text);
  throw new Refusal("invalid-request", `--limit-inodes: ${quote(text)} must be a whole number, 0 or more`);
}

export function register(program: Command): void {
  withCommonFlags(program.command("track"))
    .description("keep a volume's usage on record, by a project quota where the filesystem has them")
    .argument("<path>", "the volume's directory")
    .option("--name <name>", "a name for listings and metrics")
    .option(
      "--limit-bytes <size>",
      "stop writers at this size: bytes, or a quantity such as 10Gi; 0 for none",
    )
    .option("--limit-inodes <count>", "stop writers at this many inodes; 0 for none")
    .addHelpText("after", trackExamples)
    .action(async (path: string, flags: TrackFlags) => {
      const { name, limitBytes } = flags;
      const volume = await track(socketOf(flags), {
        path,
        name,
        limitBytes,
        limitInodes: inodeCount(flags.limitInodes),
      });
      printResult(flags, volume, describeTracked(volume));
      if (volume.problem) process.exitCode = 1;
    });

  withCommonFlags(program.command("untrack"))
    .description("stop tracking a volume, clear its limits and free its project ID")
    .argument("<path>", "the volume's directory, which need not exist any more")
    .addHelpText("after", "\nExample:\n  volready untrack /srv/volumes/db")
    .action(async (path: string, flags: CommonFlags) => {
      const result = await untrack(socketOf(flags), path);
      printResult(flags, result, describeUntracked(result));
    });

  withCommonFlags(program.command("volumes"))
    .description("list the tracked volumes with their latest figures")
    .addHelpText("after", "\nExample:\n  volready volumes --json | jq '.volumes[] | {path, bytes}'")
    .action(async (flags: CommonFlags) => {
      const volumes = await listVolumes(socketOf(flags));
      printResult(flags, { volumes }, volumeTable(volumes));
    });
}
