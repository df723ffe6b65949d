import { writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { allowPaths } from "../../src/core/services/allowed-paths.ts";
import { loadConfig } from "../../src/platform/config/load.ts";
import { parseConfig } from "../../src/platform/config/parse.ts";
import { Refusal } from "../../src/platform/util/errors.ts";
import { matchesName } from "../../src/platform/util/paths.ts";
import { useScratch } from "../support/needs.ts";

const scratch = useScratch();
const parse = (text: string) => parseConfig(text, "config.yaml");

function load(bytes: string | Buffer) {
  const config = join(scratch().dir(), "config.yaml");
  writeFileSync(config, bytes);
  return loadConfig({ config });
}

const sample = `# A node's config
socket: /run/x.sock
threads: 8
allowedPaths:
  - /mnt/données/*
limits: { history: 10 }
csi:
  - listen: /a.sock
    upstream: /b.sock
    fsGroupPolicy: File
    policy: always
    passthrough: true
`;

describe("config", () => {
  it("gives the documented defaults", () => {
    expect(parse("")).toMatchObject({
      socket: "/run/volready/volready.sock",
      stateDir: "/var/lib/volready",
      allowedPaths: ["/var/lib/kubelet/pods/*/volumes/*/*"],
      logLevel: "info",
      limits: { walks: 128, queue: 256, history: 256, connections: 512 },
      quota: { mode: "auto" },
      discover: [],
    });
  });

  it("gives nri its own defaults, and reads a bare off as a word", () => {
    expect(parse("nri: { storageClasses: [local-path], limit: false }").nri).toMatchObject({
      socket: "/var/run/nri/nri.sock",
      emptyDir: false,
      policy: "on-root-mismatch",
      modes: "needed",
      limit: "off",
    });
  });

  it.each([
    "\n",
    "# only a comment\n",
    "---\n",
    "\uFEFF",
    "{}",
    "metrics:\n  # listen: x\nquota:\nlimits:\n",
  ])("reads %j as the defaults", async (text) => expect(await load(text)).toEqual(parse("")));

  it.each([
    ["plain", sample],
    ["a BOM", `\uFEFF${sample}`],
    ["CRLF", sample.replaceAll("\n", "\r\n")],
    ["CR", sample.replaceAll("\n", "\r")],
    ["UTF-16LE", Buffer.from(`\uFEFF${sample}`, "utf16le")],
    ["UTF-16BE", Buffer.from(`\uFEFF${sample}`, "utf16le").swap16()],
    ["a Latin-1 comment", Buffer.concat([Buffer.from("# déjà\n", "latin1"), Buffer.from(sample)])],
    ["quoted values", sample.replace("8", '"8"').replace("10", "'10'").replace("true", '"true"')],
    ["yes for true", sample.replace("true", "yes")],
    ["document markers", `---\n${sample}---\n`],
    ["trailing comments", sample.replaceAll("\n", "  # why\n")],
  ])("reads the same with %s", async (_, bytes) => {
    expect(await load(bytes)).toMatchObject({
      socket: "/run/x.sock",
      threads: 8,
      allowedPaths: ["/mnt/données/*"],
      limits: { history: 10, walks: 128 },
      csi: [{ passthrough: true }],
    });
  });

  it.each([
    ["\nsockett: /a", "line 2: sockett: unknown key"],
    ["\nsockett:", "line 2: sockett: unknown key"],
    ["metrics:\n  port: 1", "line 2: metrics.port: unknown key"],
    ["metrics:\n  listen: 9846", 'line 2: metrics.listen: must be "HOST:PORT"'],
    ["metrics: { listen: 'a:99999' }", "line 1: metrics.listen"],
    ["\r\n\r\nthreads: many", "line 3: threads"],
    ["threads: 0", "line 1: threads"],
    ["allowedPaths:\n  - /a\n  - b", "line 3: allowedPaths[1]: must be an absolute path"],
    ["allowedPaths: [/a/**]", "allowedPaths[0]: may use only"],
    ["allowedPaths:\n  # - /a\n", "line 1: allowedPaths: must be a list"],
    [`socket: /${"x".repeat(107)}`, "socket: must be at most 107 bytes"],
    ["threads: 1\nthreads: 2", /line 2: .*unique.*threads/],
    ["metrics:\n\tlisten: a", /line 2: Tabs/],
    ["threads:\u00A08\nlogLevel: info", "line 1: a no-break space"],
    [Buffer.from("threads: 8\n", "utf16le").toString(), "line 1: holds a NUL byte; save the file as UTF-8"],
    ["threads: 1\n---\nthreads: 2", "line 2: a second document"],
    ["socket=/a", 'line 1: expected lines of the form "key: value"'],
    ["socket: *nowhere", "nowhere"],
    [sample.replace("    policy: always\n", ""), "line 8: csi[0].policy: is required"],
    [
      sample.replace("always", "pod").replace("true", "false"),
      "line 11: csi[0].policy: pod needs a kubernetes",
    ],
    ["nri: { limit: size }", "line 1: nri: serves nothing"],
    ["nri:\n  storageClasses: local-path", "line 2: nri.storageClasses: must be a list"],
    ["nri:\n  emptyDir: true\n  limit: 10Gi", "line 3: nri.limit: must be off or size"],
    ["nri:\n  emptyDir: true\n  idmap: group", "line 3: nri.idmap: unknown key"],
    [sample.replace("passthrough: true", "limit: size"), "line 12: csi[0].limit: needs a kubernetes section"],
    ['"a\\e[31m": 1', "a\\x1b[31m: unknown key"],
  ])("names the key and the line of %j", (text, message) => {
    expect(() => parse(text)).toThrow(message);
  });

  it("refuses a missing file, a legacy encoding in a value, and a huge file", async () => {
    await expect(loadConfig({ config: join(scratch().path, "none") })).rejects.toThrow("ENOENT");
    await expect(load(Buffer.from(sample, "latin1"))).rejects.toThrow("line 5: not valid UTF-8");
    await expect(load("#".repeat(300_000))).rejects.toThrow("exceeds 256 KiB");
  });

  it("ends any damaged text in a config or a refusal", () => {
    const splice = fc.tuple(fc.nat(sample.length), fc.nat(9), fc.string({ maxLength: 6 }));
    const property = fc.property(splice, ([at, cut, text]) => {
      try {
        expect(parse(sample.slice(0, at) + text + sample.slice(at + cut)).socket).toMatch(/^\//);
      } catch (error) {
        expect(error).toBeInstanceOf(Refusal);
      }
    });
    fc.assert(property, { seed: 3, numRuns: 500 });
  });
});

describe("allowedPaths", () => {
  const { admit } = allowPaths(["/pods/*/volumes/*/*", "/mnt/data", "/srv/pv-*"]);

  it.each([
    ["/pods/a/volumes/csi/pv", "/pods"],
    ["/pods/a/volumes/csi/pv/mount/deep", "/pods"],
    ["//pods/./a/volumes/csi/pv/", "/pods"],
    ["/mnt/data", "/mnt/data"],
    ["/srv/pv-1", "/srv"],
  ])("admits %s", (path, trustedPrefix) => expect(admit(path)).toEqual({ trustedPrefix }));

  it.each([
    "/pods/a/volumes/csi",
    "/pods/a/volumes/csi/.",
    "/pods/a/volumes/../..",
    "/mnt/database",
    "/mnt",
    "/srv/x",
    "/",
  ])("forbids %s", (path) =>
    expect(() => admit(path)).toThrow(expect.objectContaining({ code: "forbidden-path" })),
  );

  it("matches a name as a regular expression would", () => {
    const textOf = (...letters: string[]) => fc.string({ unit: fc.constantFrom(...letters), maxLength: 6 });
    const property = fc.property(textOf("a", "b", "*"), textOf("a", "b"), (glob, name) => {
      expect(matchesName(glob, name)).toBe(new RegExp(`^${glob.replaceAll("*", ".*")}$`).test(name));
    });
    fc.assert(property, { seed: 3, numRuns: 2000 });
  });
});
