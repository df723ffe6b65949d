// The text of /etc/projects (`id:path`) and /etc/projid (`name:id`), which kubelet and people write too.
// Text is held as latin1, one character a byte, so other lines survive whatever they contain.
import { escapeName } from "../../platform/util/escape.ts";

export interface ProjectTexts {
  projects: string;
  projid: string;
}

/** Paths by project ID. */
export type Listing = ReadonlyMap<number, string>;

const linesOf = (text: string): string[] => text.match(/[^\n]*\n|[^\n]+/g) ?? [];

const idIn = (pattern: RegExp, line: string): number | undefined => {
  const digits = pattern.exec(line)?.[1];
  return digits === undefined ? undefined : Number(digits);
};
const idInProjects = (line: string): number | undefined => idIn(/^\s*(\d+)\s*:/, line);
const idInProjid = (line: string): number | undefined => idIn(/^(?!\s*#)[^:]*:\s*(\d+)/, line);
const ownIdIn = (line: string): number | undefined => idIn(/^volready-(\d+):\1\n?$/, line);

const projidLine = (id: number): string => `volready-${id}:${id}\n`;
const projectsLine = (id: number, path: string): string =>
  Buffer.from(`${id}:${escapeName(path).replaceAll(":", "\\x3a")}\n`).toString("latin1");

/** Every ID that either file names, whoever wrote it. */
export function listedIds({ projects, projid }: ProjectTexts): Set<number> {
  const ids = [...linesOf(projects).map(idInProjects), ...linesOf(projid).map(idInProjid)];
  return new Set(ids.filter((id) => id !== undefined));
}

/**
 * The texts in which volready's lines are exactly `wanted`. A line is volready's if projid gives its ID to
 * `volready-ID`, or if it is the very line of a `retired` project, whose projid line may have gone first.
 */
export function withListing(
  texts: ProjectTexts,
  wanted: Listing,
  retired: Listing = new Map(),
): ProjectTexts {
  const wantedPaths = new Set(Array.from(wanted, ([id, path]) => projectsLine(id, path)));
  const wantedNames = new Set(Array.from(wanted.keys(), projidLine));
  const retiredPaths = new Set(Array.from(retired, ([id, path]) => projectsLine(id, path)));
  const ownIds = new Set(linesOf(texts.projid).map(ownIdIn));
  ownIds.delete(undefined);
  return {
    projects: edit(
      texts.projects,
      wantedPaths,
      (line) => ownIds.has(idInProjects(line)) || retiredPaths.has(line),
    ),
    projid: edit(texts.projid, wantedNames, (line) => ownIdIn(line) !== undefined),
  };
}

function edit(text: string, wanted: ReadonlySet<string>, isOurs: (line: string) => boolean): string {
  const missing = new Set(wanted);
  const kept = linesOf(text).filter((line) => missing.delete(line) || !isOurs(line));
  // A last line without a newline stays last, and so stays as it is.
  const unterminated = kept.at(-1)?.endsWith("\n") === false ? kept.splice(-1) : [];
  return [...kept, ...missing, ...unterminated].join("");
}
