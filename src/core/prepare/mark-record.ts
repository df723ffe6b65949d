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

// Imported on use: most runs never need a record, and the modules behind this one are slow to load.
const stateFiles = () => import("../../platform/util/state-files.ts");

/** A record that cannot be read gives a damaged mark. */
async function readContent(file: string): Promise<Content | undefined> {
  try {
    const { version, path, mark, nfs } = await (await stateFiles()).readJson(file);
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

  private constructor(
    root: Root,
    readonly stateDir: string,
  ) {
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
    const { fileFor, writeJson } = await stateFiles();
    const ownFile = fileFor(this.#directory, root.durableKey());
    const current = { path: escapeName(root.path), mark, nfs: nfsPlacesOf(root)[0] };
    for (const [file, content] of new Map(this.#own).set(ownFile, current)) {
      await writeJson(file, { version: 1, ...content, mark }, { durably: true });
      this.#own.set(file, { ...content, mark });
    }
  }

  async remove(): Promise<void> {
    for (const file of this.#own.keys()) await (await stateFiles()).removeJson(file);
    this.#own.clear();
  }

  async #find(): Promise<void> {
    const listed = await (await stateFiles()).filesIn(this.#directory).catch(() => undefined);
    if (listed?.length === 0) return;
    const places = nfsPlacesOf(this.#root);
    const [own, above] = await Promise.all([
      this.#filesFor([this.#root.durableKey()]),
      this.#filesFor(this.#root.durableKeysAbove()),
    ]);
    const files = new Set(listed ?? [...own, ...above]);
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
    const { fileFor } = await stateFiles();
    return new Set(spellings.map((key) => fileFor(this.#directory, key)));
  }
}
