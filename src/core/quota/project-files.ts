// Edits the two shared files as kubelet does: lock projects, then projid; write projid, then projects.
//
// kubelet does not look again at a file once it has its lock. If the file was renamed over meanwhile, it works on
// the old text, unprotected. So new lines are appended, which keeps the inode and the lock that it waits for. Only
// a removal renames; kubelet may then bring our line back, and the next scan removes it again.
//
// Some nodes, such as Talos and Bottlerocket, let no container write them. They are then only read. The record
// still keeps our IDs apart, and other programs see an ID's usage and limits in the filesystem.

import { constants, type Stats } from "node:fs";
import { type FileHandle, lstat, open, readFile, rename, rm } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import type { QuotaConfig } from "../../platform/config/quota.ts";
import { tryLock, unlock } from "../../platform/native/service.ts";
import { Serial } from "../../platform/util/async.ts";
import { errnoOf, messageOf, Refusal } from "../../platform/util/errors.ts";
import { escapeName, quote } from "../../platform/util/escape.ts";
import { syncDirectoryOf } from "../../platform/util/state-files.ts";
import { type Listing, listedIds, type ProjectTexts, withListing } from "./project-lines.ts";

const lockWaitMilliseconds = 10_000;
const mostRetired = 1000;

interface LockedFile {
  path: string;
  handle: FileHandle;
  stats: Stats;
  text: string;
}
type LockedPair = Record<keyof ProjectTexts, LockedFile>;

export class ProjectFiles {
  readonly #serial = new Serial();
  readonly #retired = new Map<number, string>();
  readonly #config: Pick<QuotaConfig, "projectsFile" | "projidFile">;
  /** What the record wants listed at this moment. */
  readonly #wanted: () => Listing;
  #isReadOnly = false;

  constructor(config: Pick<QuotaConfig, "projectsFile" | "projidFile">, wanted: () => Listing) {
    this.#config = config;
    this.#wanted = wanted;
  }

  /** The IDs that either file names, read without the locks. */
  async listed(): Promise<ReadonlySet<number>> {
    return listedIds(await this.#peek());
  }

  /**
   * Runs `choose` under both locks with the IDs that are listed, then lists what it put on record. kubelet waits
   * for these locks, so `choose` must not touch a volume.
   */
  allocate(choose: (listed: ReadonlySet<number>) => Promise<void>): Promise<void> {
    return this.#edit((texts) => choose(listedIds(texts)));
  }

  /** Notes a project whose line must go, even if its projid line has gone already. */
  retire(id: number, path: string): void {
    this.#retired.delete(id);
    this.#retired.set(id, path);
    const [oldest = id] = this.#retired.keys();
    if (this.#retired.size > mostRetired) this.#retired.delete(oldest);
  }

  /** Makes the files agree with the record. Where they do already, it neither locks nor creates them. */
  async sync(): Promise<void> {
    const { projects, projid } = await this.#peek();
    const next = withListing({ projects, projid }, this.#wanted(), this.#retired);
    if (next.projects !== projects || next.projid !== projid) await this.#edit();
  }

  async #peek(): Promise<ProjectTexts> {
    const read = (path: string): Promise<string> => readFile(path, "latin1").catch(() => "");
    return { projects: await read(this.#config.projectsFile), projid: await read(this.#config.projidFile) };
  }

  #edit(before?: (texts: ProjectTexts) => Promise<void>): Promise<void> {
    return this.#serial.run(async () => {
      try {
        const deadline = performance.now() + lockWaitMilliseconds;
        let pending = before;
        for (let written = false; !written && !this.#isReadOnly; ) {
          written = await this.#withLocks(deadline, async (files) => {
            const texts = { projects: files.projects.text, projid: files.projid.text };
            await pending?.(texts);
            pending = undefined;
            return write(files, withListing(texts, this.#wanted(), this.#retired));
          });
        }
        await pending?.(await this.#peek());
      } catch (error) {
        if (!errnoOf(error)) throw error;
        throw new Refusal(
          "unavailable",
          `cannot update the project files (${escapeName(messageOf(error))})`,
          { remedy: "quota.projectsFile and quota.projidFile must be plain files in a writable directory" },
        );
      }
    });
  }

  /** Gives false without doing the work, if the files may not be written. */
  async #withLocks(deadline: number, work: (files: LockedPair) => Promise<boolean>): Promise<boolean> {
    const take = (path: string): Promise<LockedFile | undefined> =>
      lock(path, deadline).catch((error) => {
        if (!["EROFS", "EACCES", "EPERM"].includes(errnoOf(error) ?? "")) throw error;
        this.#isReadOnly = true;
        return undefined;
      });
    const projects = await take(this.#config.projectsFile);
    try {
      const projid = projects && (await take(this.#config.projidFile));
      return projects && projid
        ? await work({ projects, projid }).finally(() => projid.handle.close())
        : false;
    } finally {
      await projects?.handle.close();
    }
  }
}

async function lock(path: string, deadline: number): Promise<LockedFile> {
  const { O_RDWR, O_CREAT, O_APPEND, O_NOFOLLOW } = constants;
  for (;;) {
    const handle = await open(path, O_RDWR | O_CREAT | O_APPEND | O_NOFOLLOW, 0o644);
    try {
      const stats = await handle.stat();
      if (!stats.isFile()) throw new Refusal("unsupported", `${quote(path)} must be a regular file`);
      if (tryLock(handle.fd)) {
        const file = { path, handle, stats, text: await handle.readFile("latin1") };
        if (await isCurrent(file)) return file;
      }
    } catch (error) {
      await handle.close();
      throw error;
    }
    await handle.close();
    if (performance.now() > deadline) {
      throw new Refusal("busy", `another process keeps ${quote(path)} locked`, { path, remedy: "try again" });
    }
    await sleep(2);
  }
}

const isCurrent = async ({ path, stats }: LockedFile): Promise<boolean> =>
  (await lstat(path).catch(() => undefined))?.ino === stats.ino;

/** False if a writer with a stale lock replaced a file meanwhile: the edit must then be made again. */
async function write(files: LockedPair, next: ProjectTexts): Promise<boolean> {
  const edits = (["projid", "projects"] as const)
    .map((name) => ({ file: files[name], text: next[name] }))
    .filter(({ file, text }) => text !== file.text);
  const bothCurrent = async (): Promise<boolean> =>
    (await Promise.all([isCurrent(files.projid), isCurrent(files.projects)])).every(Boolean);

  if (edits.every(({ file, text }) => text.startsWith(file.text))) {
    for (const { file, text } of edits) await append(file, text.slice(file.text.length));
    return bothCurrent();
  }
  try {
    for (const { file, text } of edits) await stage(file.path, Buffer.from(text, "latin1"), file.stats);
    if (!(await bothCurrent())) return false;
    for (const { file } of edits) await rename(temporaryOf(file.path), file.path);
  } finally {
    for (const { file } of edits) await rm(temporaryOf(file.path), { force: true });
  }
  for (const { file } of edits) await syncDirectoryOf(file.path);
  await outwaitStaleWriters(files);
  return true;
}

async function append({ handle, text }: LockedFile, lines: string): Promise<void> {
  try {
    await handle.appendFile(lines, "latin1");
    await handle.datasync();
  } catch (error) {
    // Half a line would run into the next writer's.
    await handle.truncate(text.length);
    throw error;
  }
}

/** Lets those who wait on the old inodes finish, so that our next edit cannot overwrite theirs. */
async function outwaitStaleWriters({ projects, projid }: LockedPair): Promise<void> {
  unlock(projid.handle.fd);
  unlock(projects.handle.fd);
  for (let attempt = 0; attempt < 200; attempt++) {
    await sleep(5);
    if (tryLock(projects.handle.fd)) return;
  }
}

/** One fixed name a file, so a crash leaves at most one behind. The caller holds the file's lock. */
const temporaryOf = (file: string): string => join(dirname(file), `.${basename(file)}.volready`);

/** Writes and syncs the next version of `file` beside it, owned as `like` is. The caller renames it. */
export async function stage(file: string, content: Buffer, like: Stats): Promise<void> {
  const temporary = temporaryOf(file);
  await rm(temporary, { force: true });
  const handle = await open(temporary, "wx", 0o600);
  try {
    await handle.writeFile(content);
    await handle.chown(like.uid, like.gid);
    await handle.chmod(like.mode & 0o7777);
    await handle.sync();
  } catch (error) {
    await rm(temporary, { force: true });
    throw error;
  } finally {
    await handle.close();
  }
}
