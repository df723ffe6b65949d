import type { Stats } from "node:fs";
import { open, rm } from "node:fs/promises";
import { basename, dirname, join } from "node:path";

/** One fixed name a file, so a crash leaves at most one behind. The caller holds the file's lock. */
export const temporaryOf = (file: string): string => join(dirname(file), `.${basename(file)}.volready`);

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

export async function syncDirectoryOf(file: string): Promise<void> {
  const directory = await open(dirname(file), "r");
  await directory.sync().finally(() => directory.close());
}
