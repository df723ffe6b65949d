import { engine, type Identity, type RootFacts, type RootHandle } from "../native/engine.ts";
import { errnoOf, messageOf, Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { absolutePath, isAtOrBelow, namesOf, rebase } from "../util/paths.ts";
import { type Mount, parseMountinfo } from "./mountinfo.ts";
import { locateSystemDirectories } from "./system-dirs.ts";

/** The open root of a tree. It keeps its mount busy until it is closed. */
export class Root {
  #closing?: Promise<void>;
  readonly #beforeClose: (() => Promise<void>)[] = [];

  constructor(
    /** Absolute, and otherwise as the caller spelt it. */
    readonly path: string,
    readonly handle: RootHandle,
    public facts: RootFacts,
  ) {}

  /** In a chroot the mount may not be listed; it then counts as an unknown filesystem with no other view. */
  get mount(): Mount {
    const id = this.facts.mountId;
    const unlisted = { id, parentId: -1, device: "", root: "/", mountPoint: "/", fsType: "unknown" };
    return (
      parseMountinfo(this.facts.mountinfo ?? "")[0] ?? {
        ...unlisted,
        isSlave: false,
        source: "",
        superOptions: [],
      }
    );
  }

  get key(): string {
    return `${this.facts.dev}:${this.facts.ino}`;
  }

  get isWholeFilesystem(): boolean {
    return this.facts.isMountRoot && this.mount.root === "/" && this.mount.device !== "";
  }

  get hasMountsBelow(): boolean {
    return this.facts.hasMountsBelow;
  }

  /** From the top of its own filesystem, as bytes: the same through every bind mount. */
  get pathInFilesystem(): string {
    const { mountPoint, root } = this.mount;
    return rebase(this.facts.realPath.toString("latin1"), mountPoint, root);
  }

  /** Each other path (as bytes) at which a mount shows this inode, the mount that shows most first. */
  get spellings(): string[] {
    return this.facts.spellings;
  }

  /** Names this directory across remounts and reboots, which device numbers do not survive. */
  durableKey(): string {
    return this.facts.filesystemId ? this.#keyOfInode(this.facts) : this.#keyOfPath(0);
  }

  /** The same for the directories above it in its filesystem. */
  durableKeysAbove(): string[] {
    if (this.facts.filesystemId) return this.facts.ancestors.map((above) => this.#keyOfInode(above));
    return this.#namesFromSource().map((_, level) => this.#keyOfPath(level + 1));
  }

  /** For work in the background that uses the handle, and must end first. */
  beforeClose(end: () => Promise<void>): void {
    this.#beforeClose.push(end);
  }

  close(): Promise<void> {
    this.#closing ??= Promise.all(this.#beforeClose.map((end) => end())).then(() =>
      engine().closeRoot(this.handle),
    );
    return this.#closing;
  }

  #keyOfInode({ filesystemId, ino, bornNs }: Identity): string {
    return `${this.mount.fsType}:${Buffer.from(filesystemId, "latin1").toString("hex")}:${ino}:${bornNs}`;
  }

  #keyOfPath(levelsUp: number): string {
    const names = this.#namesFromSource();
    return `${this.mount.fsType}:${names.slice(0, names.length - levelsUp).join("/")}`;
  }

  /** NFS shows the same directory under any split between the export and the path below it. */
  #namesFromSource(): string[] {
    return namesOf(`${this.mount.source}/${this.pathInFilesystem}`);
  }
}

function refusalFor(error: unknown, path: string, names: string[]): unknown {
  const { symlinkIndex, symlinkTarget } = error as { symlinkIndex?: number; symlinkTarget?: Buffer };
  if (symlinkIndex !== undefined && symlinkTarget) {
    const link = `a symlink to ${quote(symlinkTarget)}`;
    return symlinkIndex === names.length - 1
      ? new Refusal("invalid-request", `${quote(path)} is ${link}`, {
          path,
          remedy: "name the target itself if you mean it",
        })
      : new Refusal(
          "forbidden-path",
          `${quote(path)} leads through ${quote(names[symlinkIndex] ?? "")}, ${link}`,
        );
  }
  switch (errnoOf(error)) {
    case undefined:
      return error;
    case "ENOENT":
      return new Refusal("not-found", `${quote(path)} does not exist`, { path, errno: "ENOENT" });
    case "ENOTDIR":
      return new Refusal("not-found", `${quote(path)} does not exist: a part of it is not a directory`);
    case "EACCES":
    case "EPERM":
      return new Refusal("forbidden-path", `no permission to open ${quote(path)}`, {
        path,
        remedy:
          process.geteuid?.() === 0
            ? "root is denied too, as on NFS with root squash: export it with no_root_squash, or see what confines this process"
            : "run as root or as its owner",
      });
    case "ELOOP":
    case "ENAMETOOLONG":
      return new Refusal("invalid-request", `cannot open ${quote(path)}: ${messageOf(error)}`);
    case "EMFILE":
    case "ENFILE":
    case "EAGAIN":
    case "ENOMEM":
      return new Refusal("busy", `no descriptor, thread or memory is left (${messageOf(error)})`, {
        remedy: "try again",
      });
    default:
      return new Refusal("unavailable", `cannot open ${quote(path)}: ${messageOf(error)}`, {
        path,
        remedy: "check its storage",
      });
  }
}

interface OpenOptions {
  /** The leading part of the path that may hold symlinks. Default: all but the last name. */
  trustedPrefix?: string;
}

/** Cuts an absolute path into the part that may hold symlinks, and the names after it that may not be one. */
export function splitByTrust(path: string, trustedPrefix?: string): { prefix: string; names: string[] } {
  const all = namesOf(path);
  // The last name is never trusted: a PATH that is a symlink is refused whoever vouches for it.
  const trusted = namesOf(trustedPrefix ?? path).slice(0, Math.max(0, all.length - 1));
  const prefix = `/${trusted.join("/")}`;
  const names = all.slice(trusted.length);
  if (trustedPrefix !== undefined && (!isAtOrBelow(path, prefix) || names.includes(".."))) {
    throw new Refusal("forbidden-path", `${quote(path)} is not plainly below ${quote(prefix)}`);
  }
  return { prefix, names };
}

/** Unguarded, and so only for the `Opener`. */
export async function openRoot(spelt: string, { trustedPrefix }: OpenOptions = {}): Promise<Root> {
  const path = absolutePath(spelt);
  const { prefix, names } = splitByTrust(path, trustedPrefix);
  try {
    // A writer locates them again when it locks the tree.
    await locateSystemDirectories(10_000);
    const { handle, facts } = await engine().openRoot(prefix, names);
    return new Root(namesOf(path).includes("..") ? facts.realPath.toString() : path, handle, facts);
  } catch (error) {
    throw refusalFor(error, path, names);
  }
}
