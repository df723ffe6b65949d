// What a program written against one build of volready can depend on, as lines of text. It is found by running that
// build, so one description serves the last release and this checkout.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parse, stringify } from "yaml";
import { type Rig, startRig } from "../csi/rig.ts";
import { type CliOptions, runCli, startCli } from "../support/cli.ts";
import type { Json } from "../support/daemon.ts";
import { labelA } from "../support/engine.ts";
import { mountDisk } from "../support/mounts.ts";
import { markOf } from "../support/oracle.ts";
import { run, shell, until } from "../support/run.ts";
import type { Scratch } from "../support/scratch.ts";
import { fillTree } from "../support/trees.ts";

/** Each leaf of a value, with its path. */
function leavesOf(value: Json, path = ""): [string, unknown][] {
  if (Array.isArray(value)) return value.flatMap((item) => leavesOf(item, `${path}[]`));
  if (typeof value !== "object" || value === null) return [[path, value]];
  return Object.entries(value).flatMap(([key, item]) => leavesOf(item, `${path}.${key}`));
}

const fieldsOf = (what: string, value: Json): string[] =>
  leavesOf(value).map(([path, leaf]) => `${what}: ${path} ${typeof leaf}`);

async function commandLine(options: CliOptions): Promise<string[]> {
  const help = async (...command: string[]) => (await runCli([...command, "--help"], options)).stdout;
  const lines: string[] = [];
  const flagsIn = (text: string, command: string) => {
    for (const [, short, long, value] of text.matchAll(/^ {2}(?:(-\w), )?(--[\w-]+)( <)?/gm)) {
      lines.push(
        ...[short, long].flatMap((flag) => (flag ? `flag ${command} ${flag}${value ? " VALUE" : ""}` : [])),
      );
    }
  };
  const top = await help();
  flagsIn(top, "volready");
  for (const [, command = ""] of top.matchAll(/^ {2}([a-z]+) \[options\]/gm))
    flagsIn(await help(command), command);
  return lines;
}

function library(checkout: string): string[] {
  const script =
    'Object.entries(require(process.argv[1])).map(([name, value]) => name + " " + typeof value).join("\\n")';
  const values = run(process.execPath, "-p", script, join(checkout, "dist/index.cjs")).trim().split("\n");
  const exported = readFileSync(join(checkout, "src/index.ts"), "utf8").matchAll(
    /export (?:type )?\{([^}]*)\}/g,
  );
  const names = [...exported].flatMap(([, list = ""]) => list.match(/\w+(?=\s*(,|$))/g) ?? []);
  return [...values.map((value) => `export ${value}`), ...names.map((name) => `declared ${name}`)];
}

function routes(document: Json): string[] {
  function shapeOf(schema: Json, path: string): string[] {
    if (schema.$ref) return shapeOf(document.components.schemas[schema.$ref.split("/").pop()], path);
    const choices = schema.anyOf ?? schema.oneOf ?? schema.allOf;
    if (choices) return choices.flatMap((choice: Json) => shapeOf(choice, path));
    if (schema.items) return shapeOf(schema.items, `${path}[]`);
    if (schema.properties) {
      return Object.entries(schema.properties).flatMap(([key, field]) => shapeOf(field, `${path}.${key}`));
    }
    const values = schema.enum ?? (schema.const === undefined ? undefined : [schema.const]);
    return values ? values.map((value: unknown) => `${path} = ${value}`) : [`${path} ${schema.type}`];
  }
  const bodyOf = (message: Json, what: string): string[] =>
    Object.values<Json>(message?.content ?? {}).flatMap(({ schema = {} }) => shapeOf(schema, `${what} `));

  return Object.entries<Json>(document.paths).flatMap(([path, operations]) =>
    Object.entries<Json>(operations).flatMap(([method, { parameters = [], requestBody, responses }]) => {
      const route = `route ${method.toUpperCase()} ${path}`;
      return [
        ...parameters.flatMap((parameter: Json) =>
          shapeOf(parameter.schema, `${route} ${parameter.in} ${parameter.name}`),
        ),
        ...bodyOf(requestBody, `${route} body`),
        ...Object.keys(responses).map((status) => `${route} answers ${status}`),
        ...bodyOf(responses[200], `${route} answer`),
      ];
    }),
  );
}

/** The exit status and the JSON of real runs. */
async function runs(scratch: Scratch, { daemon }: Rig, disk: string, options: CliOptions): Promise<string[]> {
  const [tree, frozen, slow] = [scratch.dir(disk), scratch.dir(disk), scratch.dir(disk)];
  for (const root of [tree, frozen]) fillTree(root, 1, 1);
  fillTree(slow, 1, 1000);
  shell(frozen, "chattr +i d0/f0");
  const socket = ["--socket", daemon.socket];
  const commands = {
    "a check with differences": ["check", tree, "--group", 2000, "--owner", 7, "--label", labelA],
    "a prepare": ["prepare", tree, "--group", 2000, "--label", labelA],
    "a skip": ["prepare", tree, "--group", 2000, "--label", labelA],
    "a clean check": ["check", tree, "--group", 2000],
    "a prepare with failures": ["prepare", frozen, "--group", 2000],
    "a prepare in the daemon": ["prepare", tree, "--group", 3000, ...socket],
    "a missing path": ["prepare", `${tree}/missing`, "--group", 2000],
    "a bad value": ["prepare", tree, "--group", 2000, "--modes", "wide"],
    "a system directory": ["check", "/etc", "--group", 2000],
    "a path that is not allowed": ["check", scratch.dir(), "--group", 2000, ...socket],
    "an absent daemon": ["jobs", "--socket", `${disk}/absent.sock`],
    "an unknown job": ["cancel", "0".repeat(16), ...socket],
    usage: ["usage", tree],
    jobs: ["jobs", ...socket],
    track: ["track", frozen, "--name", "db", ...socket],
    untrack: ["untrack", frozen, ...socket],
  };
  const lines: string[] = [];
  for (const [name, args] of Object.entries(commands)) {
    const { status, json } = await runCli([...args, "--json"], options);
    const outcome = json.error?.code ?? json.state ?? "ok";
    // Whether a new volume has been measured yet is a matter of timing.
    lines.push(
      `run ${name}: exit ${status}, ${outcome}`,
      ...(/track/.test(name) ? [] : fieldsOf(`run ${name}`, json)),
    );
  }

  const walk = startCli(["prepare", slow, "--group", 2000, "--max-calls-per-second", 20], options);
  await until("the walk has begun", () => markOf(slow));
  lines.push(
    `run a second writer: exit ${(await runCli(["prepare", slow, "--group", 3000], options)).status}`,
  );
  walk.child.kill("SIGTERM");
  lines.push(`run a walk that gets SIGTERM: exit ${(await walk.finished).status}`);
  return [...lines, ...fieldsOf("run doctor", (await runCli(["doctor", "--json", ...socket], options)).json)];
}

async function metrics(scratch: Scratch, rig: Rig, disk: string): Promise<string[]> {
  await rig.volume(scratch.dir(disk)).publish();
  await rig.daemon.call("POST", "/v1/volumes", { path: scratch.dir(disk), name: "db" });
  const text = await until("the volume is measured", async () => {
    const scrape = await rig.daemon.metrics();
    return /^volready_volume_used_bytes\{/m.test(scrape) ? scrape : undefined;
  });
  return [
    ...[...text.matchAll(/^# TYPE (.*)/gm)].map(([, nameAndType]) => `metric ${nameAndType}`),
    ...[...text.matchAll(/^(\w+)\{(.*)\}/gm)].flatMap(([, name, labels = ""]) =>
      [...labels.matchAll(/(\w+)="([^"]*)"/g)].map(([, label = "", value]) =>
        /^(outcome|kind|part|reason)$/.test(label)
          ? `metric ${name} ${label}=${value}`
          : `metric ${name} ${label}`,
      ),
    ),
  ];
}

/** What `serve --check` makes of a file with no keys, one with the fewest for a proxy, and one with every key. */
async function config(scratch: Scratch, options: CliOptions): Promise<string[]> {
  const proxy = {
    listen: "/plugin/volready.sock",
    upstream: "/plugin/csi.sock",
    fsGroupPolicy: "File",
    policy: "pod",
  };
  const files = {
    default: "",
    "default of a proxy": stringify({ kubernetes: { nodeName: "worker" }, csi: [proxy] }),
    "default of nri": stringify({ nri: { emptyDir: true } }),
    key: readFileSync(join(import.meta.dirname, "every-key.yaml"), "utf8"),
  };
  const lines: string[] = [];
  for (const [name, text] of Object.entries(files)) {
    const file = join(scratch.dir(), "config.yaml");
    writeFileSync(file, text);
    const env = { VOLREADY_STATE_DIR: undefined };
    const { status, stdout, stderr } = await runCli(["serve", "--check", "--config", file], {
      ...options,
      env,
    });
    if (status !== 0) throw new Error(stderr);
    const read = parse(stdout);
    const { kubernetes, csi, nri } = read;
    const shown = name.startsWith("default of") ? { kubernetes, csi, nri } : read;
    lines.push(
      ...leavesOf(shown)
        .filter(([, value]) => value !== undefined)
        .map(([path, value]) => `config ${name} ${path} = ${value}`),
    );
  }
  return lines;
}

export async function surfaceOf(scratch: Scratch, checkout: string): Promise<string[]> {
  const options = { program: join(checkout, "dist/cli.cjs"), stateDir: scratch.dir() };
  const disk = mountDisk(scratch, "xfs");
  const allowedPaths = [`${disk}/*`, `${scratch.path}/*/pods/*/volumes/*/*`];
  const rig = await startRig(scratch, {}, { allowedPaths }, { program: options.program });
  const lines = [
    ...(await commandLine(options)),
    ...library(checkout),
    ...routes((await rig.daemon.call("GET", "/openapi.json")).body),
    ...(await runs(scratch, rig, disk, options)),
    ...(await metrics(scratch, rig, disk)),
    ...(await config(scratch, options)),
  ];
  return [...new Set(lines)].sort();
}
