// volready's own list of volumes. It is the truth: the shared project files can lose a line.
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import * as z from "zod/mini";
import { sourceSchema } from "../../schema/volumes.ts";
import { writeDurably } from "../../util/durable-file.ts";
import { errnoOf, messageOf, Refusal } from "../../util/errors.ts";
import { escapeName, quote } from "../../util/escape.ts";

const version = 1;
const count = z.int().check(z.gte(0));
const projectId = z.int().check(z.gte(1), z.lte(2 ** 32 - 2));
const path = z.string().check(z.startsWith("/"));

/** Its paths hold one byte to a character, as those of mountinfo do. */
const placeSchema = z.strictObject({
  filesystem: z.string(),
  inode: z.string(),
  pathInFilesystem: path,
  mountPoint: path,
  mountSource: z.string(),
});
export type Place = z.infer<typeof placeSchema>;

const projectSchema = z.strictObject({
  id: projectId,
  /** `partial`: tagged, but the tree also holds entries of someone else's project. */
  phase: z.enum(["tagging", "tagged", "partial", "releasing"]),
  /** The ID that an abandoned tagging left on some entries. */
  replaces: z.optional(projectId),
  untaggable: z.optional(count),
  limitBytes: z.optional(count),
  limitInodes: z.optional(count),
});
export type Project = z.infer<typeof projectSchema>;

const entrySchema = z.strictObject({
  /** A volume that is mounted for several pods has several. */
  paths: z.tuple([path], path),
  name: z.optional(z.string()),
  source: sourceSchema,
  place: placeSchema,
  project: z.optional(projectSchema),
  /** Why the tree got no project although its filesystem has them. */
  untaggedBecause: z.optional(z.string()),
});
export type Entry = z.infer<typeof entrySchema>;

const recordSchema = z.strictObject({ version: z.literal(version), volumes: z.array(entrySchema) });

function parseRecord(text: string): Entry[] {
  const json: unknown = JSON.parse(text);
  const found = (json as { version?: unknown } | null)?.version;
  if (typeof found === "number" && found > version) {
    throw new Error(`it has version ${found}, from a newer volready; this one reads version ${version}`);
  }
  const parsed = z.safeParse(recordSchema, json);
  if (!parsed.success) {
    const [issue] = parsed.error.issues;
    throw new Error(`${issue?.path.join(".") || "top level"}: ${issue?.message}`);
  }
  const ids = parsed.data.volumes.flatMap((entry) => entry.project?.id ?? []);
  if (new Set(ids).size < ids.length) throw new Error("two volumes have one project ID");
  return parsed.data.volumes;
}

const recordIn = (stateDir: string): string => join(stateDir, "volumes.json");

/** A record that cannot be read is refused, and so is never written over. */
export async function readRecord(stateDir: string): Promise<Entry[]> {
  const file = recordIn(stateDir);
  try {
    return parseRecord(await readFile(file, "utf8"));
  } catch (error) {
    if (errnoOf(error) === "ENOENT" || errnoOf(error) === "ENOTDIR") return [];
    throw new Refusal(
      "invalid-request",
      `the record of volumes, ${quote(file)}, is damaged or unreadable (${escapeName(messageOf(error))}). ` +
        "It was left as it is: restore it, or move it away to start with no tracked volumes",
    );
  }
}

/** Atomic and durable. Calls must not overlap. */
export async function writeRecord(stateDir: string, entries: Entry[]): Promise<void> {
  const file = recordIn(stateDir);
  try {
    await writeDurably(file, `${JSON.stringify({ version, volumes: entries })}\n`);
  } catch (error) {
    throw new Refusal(
      "unavailable",
      `cannot write the record of volumes, ${quote(file)} (${errnoOf(error) ?? messageOf(error)})`,
      { remedy: "make room in the state directory, or make it writable, and try again" },
    );
  }
}
