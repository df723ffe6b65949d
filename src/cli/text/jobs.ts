import type { JobRecord } from "../../schema/jobs.ts";

/** Paths arrive escaped, and come last, so that no name can shift a column. */
export function jobTable(jobs: JobRecord[]): string {
  if (jobs.length === 0) return "No jobs.";
  const rows = [
    ["ID", "KIND", "STATE", "SCANNED", "CHANGED", "FAILED", "SECONDS", "PATH"],
    ...jobs.map((job) => [
      job.id,
      job.kind,
      job.refusal ? "refused" : job.state,
      ...[job.scanned, job.changed, job.failed].map(String),
      job.seconds.toFixed(1),
      job.path,
    ]),
  ];
  const widthOf = (column: number): number => Math.max(...rows.map((row) => row[column]?.length ?? 0));
  const widths = rows[0]?.slice(0, -1).map((_, column) => widthOf(column)) ?? [];
  return rows.map((row) => row.map((cell, column) => cell.padEnd(widths[column] ?? 0)).join("  ")).join("\n");
}

export function cancelOutcome({ id, state, path, scanned }: JobRecord): string {
  switch (state) {
    case "cancelled":
      return `Cancelled job ${id} on ${path} after ${scanned} entries.`;
    case "queued":
    case "running":
      return `Job ${id} is told to stop, but its calls on ${path} have not returned. The mount may be hung.`;
    default:
      return `Job ${id} had already ended: ${state}.`;
  }
}
