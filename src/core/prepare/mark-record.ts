// The mark of a root that cannot hold it: one JSON file in `pending/` of the state directory, named by the hash
// of the root's durable key. One listing of that directory tells which records bear on a root.
import { existsSync } from "node:fs";
import { homedir } from "node:os";
import { dirname, join } from "node:path";
import {
  isSamePlace,
  mayBeSamePath,
  type NfsPlace,
  nfsPlacesOf,
  nfsTypes,
} from "../../platform/tree/nfs-place.ts";
import type { Root } from "../../platform/tree/root.ts";
import { errnoOf } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { damagedMark } from "./mark-format.ts";

export function defaultStateDir(): string {
  if (process.env.VOLREADY_STATE_DIR) return process.env.VOLREADY_STATE_DIR;
  if (process.geteuid?.() === 0) return "/var/lib/volready";
  return join(process.env.XDG_STATE_HOME || join(homedir(), ".local/state"), "volready");
}

interface Content {
  path?: string;
  mark: string;
  /** Lets the record be found through a mount of another version, or another name of the server. */
  nfs?: NfsPlace;
}

// Imported on use: most runs never need a record, and these modules are slow to load.
const loadFs = () => import("node:fs/promises");

export async function fileFor(directory: string, key: string): Promise<string> {
  const { createHash } = await import("node:crypto");
  return join(directory, `${createHash("sha256").update(key).digest("hex")}.json`);
}

/** A record that cannot be read gives a damaged mark. */
async function readContent(file: string): Promise<Content | undefined> {
  try {
    const { version, path, mark, nfs } = JSON.parse(await (await loadFs()).readFile(file, "utf8"));
    if (version !== 1) return { mark: damagedMark };
    return { path, mark: String(mark), nfs: Array.isArray(nfs?.names) ? nfs : undefined };
  } catch (error) {
    return errnoOf(error) === "ENOENT" ? undefined : { mark: damagedMark };
  }
}

/** By file. A file's name fixes its path on the server, so each is read only once to rule it out. */
const knownPlaces = new Map<string, NfsPlace>();

async function mayBearOn(file: string, places: NfsPlace[]): Promise<boolean> {
  if (places.length === 0) return false;
  const recorded = knownPlaces.get(file) ?? (await readContent(file))?.nfs;
  if (!recorded) return false;
  knownPlaces.set(file, recorded);
  return places.some((place) => mayBeSamePath(place, recorded));
}

export class Records {
  /** The marks of the directories above the root. */
  readonly above: string[] = [];
  /** By file. The root has several if it was interrupted under several spellings. */
  readonly #own = new Map<string, Content>();
  readonly #root: Root;
  readonly #directory: string;

  private constructor(root: Root, stateDir: string) {
    this.#root = root;
    this.#directory = join(stateDir, "pending");
  }

  static async read(root: Root, stateDir: string): Promise<Records> {
    const records = new Records(root, stateDir);
    if (existsSync(records.#directory)) await records.#find();
    return records;
  }

  get own(): string[] {
    return Array.from(this.#own.values(), ({ mark }) => mark);
  }

  /** Durable on return. */
  async write(mark: string): Promise<void> {
    const root = this.#root;
    const { writeDurably } = await import("../../platform/util/durable-file.ts");
    await (await loadFs()).mkdir(this.#directory, { recursive: true, mode: 0o700 });
    const current = { path: escapeName(root.path), mark, nfs: nfsPlacesOf(root)[0] };
    for (const [file, content] of new Map(this.#own).set(await this.#ownFile(), current)) {
      await writeDurably(file, `${JSON.stringify({ version: 1, ...content, mark })}\n`);
      this.#own.set(file, { ...content, mark });
    }
  }

  async remove(): Promise<void> {
    for (const file of this.#own.keys()) await (await loadFs()).rm(file, { force: true });
    this.#own.clear();
  }

  #ownFile(): Promise<string> {
    return fileFor(this.#directory, this.#root.durableKey());
  }

  async #find(): Promise<void> {
    const names = await (await loadFs()).readdir(this.#directory).catch(() => undefined);
    if (names?.length === 0) return;
    const places = nfsPlacesOf(this.#root);
    const [own, above] = await Promise.all([
      this.#filesFor([this.#root.durableKey()]),
      this.#filesFor(this.#root.durableKeysAbove()),
    ]);
    const files = new Set(
      names?.filter((name) => name.endsWith(".json")).map((name) => join(this.#directory, name)) ?? [
        ...own,
        ...above,
      ],
    );
    for (const file of knownPlaces.keys()) {
      if (dirname(file) === this.#directory && !files.has(file)) knownPlaces.delete(file);
    }

    for (const file of files) {
      const mayBear = own.has(file) || above.has(file) || (await mayBearOn(file, places));
      const content = mayBear ? await readContent(file) : undefined;
      if (!content) continue;
      const { nfs } = content;
      const level = nfs ? places.findIndex((place) => isSamePlace(place, nfs)) : -1;
      if (own.has(file) || level === 0) this.#own.set(file, content);
      else if (above.has(file) || level > 0) this.above.push(content.mark);
    }
  }

  /** A key starts with the filesystem's type, which for NFS depends on the version. */
  async #filesFor(keys: string[]): Promise<Set<string>> {
    const { fsType } = this.#root.mount;
    const types = nfsTypes.includes(fsType) ? nfsTypes : [fsType];
    const spellings = keys.flatMap((key) => types.map((type) => type + key.slice(fsType.length)));
    return new Set(await Promise.all(spellings.map((key) => fileFor(this.#directory, key))));
  }
}
