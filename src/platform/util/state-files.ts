// The small JSON files of the state directory. Each has one writer at a time.
import { createHash } from "node:crypto";
import { mkdir, open, readdir, readFile, rename, rm } from "node:fs/promises";
import { dirname, join } from "node:path";

const draftOf = (file: string): string => `${file}.new`;

export const fileFor = (directory: string, key: string): string =>
  join(directory, `${createHash("sha256").update(key).digest("hex")}.json`);

export const filesIn = async (directory: string): Promise<string[]> =>
  (await readdir(directory)).filter((name) => name.endsWith(".json")).map((name) => join(directory, name));

export const readJson = async (file: string) => JSON.parse(await readFile(file, "utf8"));

/** A crash of the process leaves the old content or the new. With `durably`, so does one of the node. */
export async function writeJson(file: string, value: object, { durably = false } = {}): Promise<void> {
  const text = `${JSON.stringify(value)}\n`;
  await mkdir(dirname(file), { recursive: true, mode: 0o700 });
  try {
    const draft = await open(draftOf(file), "w", 0o600);
    await draft
      .writeFile(text)
      .then(() => (durably ? draft.sync() : undefined))
      .finally(() => draft.close());
    await rename(draftOf(file), file);
  } catch (error) {
    await rm(draftOf(file), { force: true });
    throw error;
  }
  if (durably) await syncDirectoryOf(file);
}

export async function removeJson(file: string): Promise<void> {
  await Promise.all([draftOf(file), file].map((path) => rm(path, { force: true })));
}

export async function syncDirectoryOf(file: string): Promise<void> {
  const directory = await open(dirname(file), "r");
  await directory.sync().finally(() => directory.close());
}
