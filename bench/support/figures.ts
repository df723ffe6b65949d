import { readFileSync } from "node:fs";

export const smoke: boolean = process.argv.includes("--smoke");

export function percentile(values: number[], share: number): number {
  return values.toSorted((a, b) => a - b)[Math.floor((values.length - 1) * share + 0.5)] ?? Number.NaN;
}

export const median = (values: number[]): number => percentile(values, 0.5);

/** `field` is a line of /proc/PID/status. */
export function megabytesOf(pid: number, field = "VmRSS"): number {
  const status = readFileSync(`/proc/${pid}/status`, "utf8");
  return (Number(new RegExp(`${field}:\\s*(\\d+)`).exec(status)?.[1]) * 1024) / 1e6;
}

export function report(what: string, figure: number, unit: string, atMost?: number): void {
  const verdict = atMost === undefined ? "" : `  (at most ${atMost}: ${figure <= atMost ? "met" : "MISSED"})`;
  console.log(`${what.padEnd(58)} ${figure.toFixed(2).padStart(8)} ${unit}${smoke ? "" : verdict}`);
}
