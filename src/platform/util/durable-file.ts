import { open, rename, rm } from "node:fs/promises";
import { dirname } from "node:path";

async function withSyncedFile(path: string, flags: string, content?: string): Promise<void> {
  const file = await open(path, flags, 0o600);
  try {
    if (content !== undefined) await file.writeFile(content);
    await file.sync();
  } finally {
    await file.close();
  }
}

/** Replaces a file so that a crash leaves the old content or the new. One writer at a time. */
export async function writeDurably(path: string, content: string): Promise<void> {
  const draft = `${path}.new`;
  try {
    await withSyncedFile(draft, "w", content);
    await rename(draft, path);
  } catch (error) {
    await rm(draft, { force: true });
    throw error;
  }
  await withSyncedFile(dirname(path), "r");
}
