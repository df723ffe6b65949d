import { open } from "node:fs/promises";
import { resolve } from "node:path";
import { legacyHookDecode } from "@exodus/bytes/encoding-lite.js";
import * as z from "zod/mini";
import { parseRequest } from "../schema/request.ts";
import { errnoOf, messageOf, Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { parseConfig } from "./parse.ts";
import { type Config, configKeys, defaultConfigFile } from "./schema.ts";
import { absolutePath, socketPath } from "./values.ts";

const maxConfigBytes = 256 * 1024;

export interface ConfigFlags {
  config?: string;
  socket?: string;
  stateDir?: string;
  threads?: string;
}

const flagsSchema = z.partial(
  z.object({ socket: socketPath, stateDir: absolutePath, threads: configKeys.shape.threads }),
);

/** The config file, with the command line's flags laid over it. */
export async function loadConfig({ config: file, socket, stateDir, threads }: ConfigFlags): Promise<Config> {
  const config = await readConfig(file);
  const overrides = {
    ...(socket && { socket: resolve(socket) }),
    ...(stateDir && { stateDir: resolve(stateDir) }),
    ...(threads !== undefined && { threads }),
  };
  return { ...config, ...parseRequest(flagsSchema, overrides) };
}

/** With no file named, the default one may be absent, which gives the defaults. */
async function readConfig(file: string | undefined): Promise<Config> {
  const name = file ?? defaultConfigFile;
  let bytes: Buffer;
  try {
    bytes = await readStart(name, maxConfigBytes + 1);
  } catch (error) {
    if (file === undefined && errnoOf(error) === "ENOENT") return parseConfig("", name);
    const cause = errnoOf(error) ?? messageOf(error);
    throw new Refusal("invalid-request", `cannot read the config ${quote(name)} (${cause})`, {
      remedy: "check --config",
    });
  }
  if (bytes.length > maxConfigBytes) {
    throw new Refusal("too-large", `the config ${quote(name)} exceeds ${maxConfigBytes / 1024} KiB`);
  }
  // UTF-8, unless a byte order mark names another encoding.
  return parseConfig(legacyHookDecode(bytes), name);
}

async function readStart(file: string, length: number): Promise<Buffer> {
  const handle = await open(file);
  return Buffer.concat(await handle.createReadStream({ end: length - 1 }).toArray());
}
