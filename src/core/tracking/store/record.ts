// volready's own list of volumes. It is the truth: the shared project files can lose a line.
//
// The file is one JSON document. Rewriting a long one for each change would cost the square of the count, so
// changes are appended to it, a line each, until they outnumber its volumes.
import { constants, open, readFile } from "node:fs/promises";
import { join } from "node:path";
import * as z from "zod/mini";
import { sourceSchema } from "../../../platform/schema/volumes.ts";
import { errnoOf, messageOf, Refusal } from "../../../platform/util/errors.ts";
import { escapeName, quote } from "../../../platform/util/escape.ts";
import { writeJson } from "../../../platform/util/state-files.ts";

/** Version 1 was a document and 2 a change to one. Each is valid as version 3, which has only more fields. */
const version = 3;
const versionSchema = z.literal([1, 2, version]);
/** A record this short is always written whole. */
const fewVolumes = 32;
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

/** What `limit: size` holds a volume to. `bytes` is absent while its PersistentVolume has not been read. */
const sizeSchema = z.strictObject({ bytes: z.optional(count), persistentVolume: z.optional(z.string()) });
export type Size = z.infer<typeof sizeSchema>;

const entrySchema = z.strictObject({
  /** A volume that is mounted for several pods has several. */
  paths: z.tuple([path], path),
  name: z.optional(z.string()),
  source: sourceSchema,
  place: placeSchema,
  project: z.optional(projectSchema),
  /** Why the tree got no project although its filesystem has them. */
  untaggedBecause: z.optional(z.string()),
  /** Version 0.3.0 listed the pods here too. They are dropped on reading, since the volume's record has them. */
  pods: z.optional(z.unknown()),
  claim: z.optional(z.strictObject({ namespace: z.string(), name: z.string() })),
  size: z.optional(sizeSchema),
  /** Its one path was a pod's mount, and has gone. The entry stays so that its limit is cleared when it is deleted. */
  isUnpublished: z.optional(z.literal(true)),
});
export type Entry = Omit<z.infer<typeof entrySchema>, "pods">;

const recordSchema = z.strictObject({ version: versionSchema, volumes: z.array(entrySchema) });

/** `index` counts the document's volumes, then those added since. `null` removes one. */
const changeSchema = z.strictObject({
  version: versionSchema,
  index: count,
  volume: z.nullable(entrySchema),
});

function parseAs<T>(schema: z.ZodMiniType<T>, json: unknown): T {
  const found = (json as { version?: unknown } | null)?.version;
  if (typeof found === "number" && found > version) {
    throw new Error(`it has version ${found}, from a newer volready; this one reads version ${version}`);
  }
  const parsed = z.safeParse(schema, json);
  if (parsed.success) return parsed.data;
  const [issue] = parsed.error.issues;
  throw new Error(`${issue?.path.join(".") || "top level"}: ${issue?.message}`);
}

function parseRecord(text: string): Entry[] {
  // Someone may have spread the document over many lines; changes follow only one that volready wrote.
  const [first = "", ...lines] = text.split("\n");
  const hasChanges = first.endsWith("]}") && lines.some(Boolean);
  const { volumes } = parseAs(recordSchema, JSON.parse(hasChanges ? first : text));
  const byIndex = new Map(volumes.entries());
  // A last line with no newline was cut short by a crash, and never took effect.
  for (const line of hasChanges ? lines.slice(0, -1).filter(Boolean) : []) {
    const { index, volume } = parseAs(changeSchema, JSON.parse(line));
    if (volume) byIndex.set(index, volume);
    else byIndex.delete(index);
  }
  const entries = Array.from(byIndex.values(), ({ pods: _, ...entry }) => entry);
  const ids = entries.flatMap((entry) => entry.project?.id ?? []);
  if (new Set(ids).size < ids.length) throw new Error("two volumes have one project ID");
  return entries;
}

/** volumes.json. Each write is atomic and durable, and must end before the next begins. */
export class RecordFile {
  readonly #file: string;
  /** By the index that a change names. An entry that was removed leaves a gap until the next rewrite. */
  #slots: (Entry | undefined)[] = [];
  /** How many more changes may be appended. None after a start or a failure, when the file may end in half a line. */
  #room = 0;

  constructor(stateDir: string) {
    this.#file = join(stateDir, "volumes.json");
  }

  /** A record that cannot be read is refused, and so is never written over. */
  async read(): Promise<Entry[]> {
    try {
      const entries = parseRecord(await readFile(this.#file, "utf8"));
      this.#slots = entries;
      return entries;
    } catch (error) {
      if (errnoOf(error) === "ENOENT" || errnoOf(error) === "ENOTDIR") return [];
      throw new Refusal(
        "invalid-request",
        `the record of volumes, ${quote(this.#file)}, is damaged or unreadable (${escapeName(messageOf(error))}). ` +
          "It was left as it is: restore it, or move it away to start with no tracked volumes",
      );
    }
  }

  /** Adds an entry, replaces one, or removes one. */
  async change(before: Entry | undefined, after: Entry | undefined): Promise<void> {
    const index = before ? this.#slots.indexOf(before) : this.#slots.length;
    const slots = this.#slots.toSpliced(index, 1, after);
    const volumes = slots.filter((entry) => entry !== undefined);
    const appends = this.#room > 0 && volumes.length > fewVolumes;
    try {
      if (appends) await this.#append(index, after);
      else await writeJson(this.#file, { version, volumes }, { durably: true });
      this.#slots = appends ? slots : volumes;
      this.#room = appends ? this.#room - 1 : volumes.length;
    } catch (error) {
      this.#room = 0;
      throw new Refusal(
        "unavailable",
        `cannot write the record of volumes, ${quote(this.#file)} (${errnoOf(error) ?? messageOf(error)})`,
        { remedy: "make room in the state directory, or make it writable, and try again" },
      );
    }
  }

  async #append(index: number, after: Entry | undefined): Promise<void> {
    const file = await open(this.#file, constants.O_WRONLY | constants.O_APPEND);
    try {
      const { size } = await file.stat();
      await file
        .appendFile(`${JSON.stringify({ version, index, volume: after ?? null })}\n`)
        .then(() => file.datasync())
        .catch(async (error: unknown) => {
          await file.truncate(size);
          throw error;
        });
    } finally {
      await file.close();
    }
  }
}
