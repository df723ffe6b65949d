// Jobs in plain words. Names arrive escaped, and come last in a row, so that none can shift a column.
import type { JobRecord } from "../../../platform/schema/jobs.ts";
import { counted, duration, grouped } from "../../../platform/util/format.ts";
import { wrap } from "../../../platform/util/wrap.ts";
import { factLines, table } from "./layout.ts";
import { describeShare, describeStrategy, problems, warningLines } from "./results.ts";

const stateOf = (job: JobRecord): string => (job.refusal ? "refused" : job.state);
const podOf = ({ pod }: JobRecord): string | undefined => pod && `${pod.namespace}/${pod.name}`;

const steps: Partial<Record<JobRecord["step"], string>> = {
  queued: "waiting for another job on its tree",
  sweeping: "sweeping behind the running pod",
  tracking: "assigning its project ID",
};

/** What a row has no room for. */
function noteOf(job: JobRecord): string {
  const parts = [
    job.pod?.claim && `claim ${job.pod.claim}`,
    steps[job.step],
    describeShare(job),
    job.strategy !== job.state && describeStrategy(job),
    job.cause,
  ];
  return parts.filter(Boolean).join("; ");
}

/** A terminal gets the start of each ID, which every command takes. */
export function jobTable(jobs: JobRecord[], isTerminal: boolean): string {
  if (jobs.length === 0) return "No jobs.";
  const cells = jobs.map((job) => [
    isTerminal ? job.id.slice(0, 8) : job.id,
    job.kind,
    stateOf(job),
    grouped(job.scanned),
    duration(job.seconds),
    podOf(job) ?? job.path,
  ]);
  const [heading, ...rows] = table(
    [["ID", "KIND", "STATE", "SCANNED", "TIME", "POD OR PATH"], ...cells],
    [3, 4],
  );
  const notes = jobs.map(noteOf).map((note) => note && `\n    ${isTerminal ? wrap(note, 80, "    ") : note}`);
  return [heading, ...rows.map((row, at) => row + notes[at])].join("\n");
}

/** One line, for a log of changes. */
export function jobLine(job: JobRecord): string {
  const note = noteOf(job);
  return `${job.id} ${job.kind} ${stateOf(job)} ${podOf(job) ?? job.path}${note && `: ${note}`}`;
}

export function describeJob(job: JobRecord): string {
  const { caller, expected, mapping } = job;
  const swaps = Object.entries(mapping ?? {}).map(
    ([kind, { onDisk, shown }]) => `${kind} ${onDisk} shows as ${shown}`,
  );
  const counts = (["changed", "vanished", "failed"] as const)
    .filter((name) => job[name] > 0)
    .map((name) => `, ${grouped(job[name])} ${name}`);
  const facts = {
    Job: `${job.id} (${job.kind})`,
    State: [stateOf(job), steps[job.step], describeShare(job)].filter(Boolean).join("; "),
    Pod: podOf(job),
    Claim: job.pod?.claim,
    Path: job.path,
    Strategy: describeStrategy(job),
    Mapping: swaps.join(", "),
    Entries: `${grouped(job.scanned)}${expected ? ` of about ${grouped(expected)}` : ""} scanned${counts.join("")}`,
    Differing: "differing" in job ? grouped(job.differing) : undefined,
    Time: `${duration(job.seconds)}, from ${job.createdAt}`,
    Caller: `${caller.door}${caller.pid ? `, pid ${caller.pid}, uid ${caller.uid}` : ""}${job.joins ? `, and ${counted(job.joins, "later request")}` : ""}`,
    Cause: job.cause,
  };
  return [...factLines(facts), ...problems(job), ...warningLines(job)].join("\n");
}

export function cancelOutcome({ id, state, path, scanned }: JobRecord): string {
  switch (state) {
    case "cancelled":
      return `Cancelled job ${id} on ${path} after ${counted(scanned, "entry", "entries")}.`;
    case "queued":
    case "running":
      return `Job ${id} is told to stop, but its calls on ${path} have not returned. The mount may be hung.`;
    default:
      return `Job ${id} had already ended: ${state}.`;
  }
}
