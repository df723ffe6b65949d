// Plain output of track, untrack and volumes. Every string in a result is escaped already.

import type { UntrackResult, Volume } from "../../../platform/schema/volumes.ts";
import { size } from "../../../platform/util/format.ts";
import { table } from "./layout.ts";

const outOf = (
  used: number | undefined,
  limit: number | undefined,
  show: (value: number) => string,
): string => (used === undefined ? "-" : show(used)) + (limit ? ` of ${show(limit)}` : "");

const warningLines = (warnings: string[]): string[] => warnings.map((warning) => `warning: ${warning}`);

export function describeTracked(volume: Volume): string {
  const { path, projectId, problem } = volume;
  const project = `project ${projectId}${volume.foreignProject ? ", which someone else assigned" : ""}`;
  const figures = `${outOf(volume.bytes, volume.limitBytes, size)}, ${outOf(volume.inodes, volume.limitInodes, String)} inodes`;
  const summary = {
    quota: `${path}: tracked by quota (${project}): ${figures}`,
    statfs: `${path}: tracked by its filesystem's own counters: ${figures}`,
    walk: `${path}: tracked by walking it at intervals, because ${volume.reason ?? "its tagging is not finished"}`,
  }[volume.method];
  return [
    summary,
    ...(problem ? [`failed, and will be tried again: ${problem}`] : []),
    ...warningLines(volume.warnings),
  ].join("\n");
}

export function describeUntracked({ path, state, projectId, warnings }: UntrackResult): string {
  const freed = state === "released" && projectId ? `; project ${projectId} is released` : "";
  return [`${path}: no longer tracked${freed}`, ...warningLines(warnings)].join("\n");
}

export function volumeTable(volumes: Volume[]): string {
  if (volumes.length === 0) return "No volume is tracked. `volready track PATH` adds one.";
  const heading = ["NAME", "STATE", "METHOD", "USED", "INODES", "AGE", "PATH"];
  const rows = volumes.map((volume) => [
    volume.name ?? "-",
    volume.limitsReached ? "full" : volume.state,
    volume.method === "quota" ? `quota ${volume.projectId}` : volume.method,
    outOf(volume.bytes, volume.limitBytes, size),
    outOf(volume.inodes, volume.limitInodes, String),
    volume.ageSeconds === undefined ? "-" : `${Math.round(volume.ageSeconds)}s`,
    volume.path,
  ]);
  return [
    ...table([heading, ...rows]),
    ...volumes.flatMap(({ path, problem }) => (problem ? `${path}: ${problem}` : [])),
  ].join("\n");
}
