import { isUtf8 } from "node:buffer";
import { open } from "node:fs/promises";
import { resolve } from "node:path";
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
  return parseConfig(decode(bytes, name), name);
}

async function readStart(file: string, length: number): Promise<Buffer> {
  const handle = await open(file);
  return Buffer.concat(await handle.createReadStream({ end: length - 1 }).toArray());
}

/** UTF-8, or UTF-16 as Windows tools save it. YAML tells them apart by the first two bytes. */
function decode(bytes: Buffer, file: string): string {
  if (bytes.length > 0 && bytes.length % 2 === 0) {
    if (bytes.readUInt16LE() === 0xfeff || bytes[1] === 0) return bytes.toString("utf16le");
    if (bytes.readUInt16BE() === 0xfeff || bytes[0] === 0) return bytes.swap16().toString("utf16le");
  }
  if (isUtf8(bytes)) return bytes.toString();
  // A legacy encoding does no harm in a comment. In a value it would name another path.
  const lines = bytes.toString().split("\n");
  const bad = lines.findIndex((line) =>
    line.replace(/(^\uFEFF?|\s)#[^"']*$|^\s*#.*/s, "").includes("\uFFFD"),
  );
  if (bad < 0) return lines.join("\n");
  throw new Refusal("invalid-request", `${quote(file)}, line ${bad + 1}: not valid UTF-8`, {
    remedy: "save the file as UTF-8",
  });
}
