// The mark of a root that cannot hold it: one JSON file in `pending/` of the state directory.
import { existsSync } from "node:fs";
import { homedir } from "node:os";
import { dirname, join } from "node:path";
import type { Root } from "../tree/root.ts";
import { errnoOf } from "../util/errors.ts";
import { escapeName } from "../util/escape.ts";

export function defaultStateDir(): string {
  if (process.env.VOLREADY_STATE_DIR) return process.env.VOLREADY_STATE_DIR;
  if (process.geteuid?.() === 0) return "/var/lib/volready";
  return join(process.env.XDG_STATE_HOME || join(homedir(), ".local/state"), "volready");
}

// Imported on use: most runs never need a record, and these modules are slow to load.
async function locate(stateDir: string, root: Root) {
  const [fs, { createHash }] = await Promise.all([import("node:fs/promises"), import("node:crypto")]);
  const name = createHash("sha256").update(root.durableKey()).digest("hex");
  return { fs, file: join(stateDir, "pending", `${name}.json`) };
}

/** The mark's text. A record that cannot be read gives one that parses as damaged. */
export async function readRecord(stateDir: string, root: Root): Promise<string | undefined> {
  if (!existsSync(join(stateDir, "pending"))) return undefined;
  const { fs, file } = await locate(stateDir, root);
  try {
    const record = JSON.parse(await fs.readFile(file, "utf8")) as { version?: unknown; mark?: unknown };
    return record.version === 1 ? String(record.mark) : "";
  } catch (error) {
    return errnoOf(error) === "ENOENT" ? undefined : "";
  }
}

export async function writeRecord(stateDir: string, root: Root, mark: string): Promise<void> {
  const { fs, file } = await locate(stateDir, root);
  const { writeDurably } = await import("../util/durable-file.ts");
  await fs.mkdir(dirname(file), { recursive: true, mode: 0o700 });
  await writeDurably(file, `${JSON.stringify({ version: 1, path: escapeName(root.path), mark })}\n`);
}

export async function removeRecord(stateDir: string, root: Root): Promise<void> {
  const { fs, file } = await locate(stateDir, root);
  await fs.rm(file, { force: true });
}
