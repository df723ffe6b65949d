import { execFileSync } from "node:child_process";
import { mkdirSync } from "node:fs";
import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { formatMark, markParts, markStatuses, parseMark } from "../../src/core/prepare/mark-format.ts";
import { canonicalLabel } from "../../src/platform/host/selinux.ts";
import { contextOf, parseMountinfo, readMounts } from "../../src/platform/tree/mountinfo.ts";
import { Refusal } from "../../src/platform/util/errors.ts";
import { escapeName, unescapeName } from "../../src/platform/util/escape.ts";
import { mountTmpfs } from "../support/mounts.ts";
import { describeWith, mounts, useScratch } from "../support/needs.ts";
import { sized } from "../support/run.ts";

const holds = (...args) => fc.assert(fc.property(...args), { seed: 1, numRuns: sized(1000, 50_000) });
const textOf = (pieces, options) =>
  fc.array(fc.constantFrom(...pieces), options).map((picked) => picked.join(""));

/** A valid text with a piece cut out and another put in. */
const damaged = (valid, pieces) =>
  fc.tuple(valid, fc.nat(), fc.nat(3), textOf(pieces, { maxLength: 2 })).map(([text, seed, cut, put]) => {
    const at = seed % (text.length + 1);
    return text.slice(0, at) + put + text.slice(at + cut);
  });

describe("labels", () => {
  const category = fc.oneof(fc.nat(12), fc.integer({ min: 1015, max: 1023 }));
  const span = fc
    .tuple(category, category, fc.boolean())
    .map(([one, other, single]) => (single ? [one, one] : [one, other].sort((a, b) => a - b)));
  const spans = fc.array(span, { minLength: 1, maxLength: 6 });
  const spell = (list) =>
    `u:r:t:s0:${list.map(([low, high]) => (low === high ? `c${low}` : `c${low}.c${high}`))}`;

  /** The kernel's spelling: ascending, with three or more in a row as a range. */
  function kernelSpelling(list) {
    const has = (number) => list.some(([low, high]) => low <= number && number <= high);
    const row = Array.from({ length: 1024 }, (_, number) => (has(number) ? "x" : " ")).join("");
    return spell([...row.matchAll(/x{3,}|x/g)].map((run) => [run.index, run.index + run[0].length - 1]));
  }

  it("get the kernel's spelling, whatever the order and overlap of their categories", () => {
    holds(spans, (list) => canonicalLabel(spell(list)) === kernelSpelling(list));
  });

  it("are refused or reach a fixed point, however damaged", () => {
    holds(damaged(spans.map(spell), [..."sc019:,.- \n\0é", "99999999999"]), (text) => {
      let canonical: string;
      try {
        canonical = canonicalLabel(text);
      } catch (error) {
        return error instanceof Refusal && !/\p{Cc}/u.test(error.message);
      }
      return canonicalLabel(canonical) === canonical && /^[\w.:,-]+$/.test(canonical);
    });
  });

  it.each([
    "u:r:t",
    "u:r:t:",
    "u::t:s0",
    "u:r:t:s0:",
    "u:r:t:s0:c1,",
    "u:r:t:s0:c1024",
    "u:r:t:s0:c01",
    "u:r:t:s0:c3.c1",
    "u:r:t:s1-s0",
    "u:r:t:s0 ",
  ])("%j is refused", (text) => expect(() => canonicalLabel(text)).toThrow(Refusal));
});

describe("mountinfo", () => {
  const name = textOf([...' \t\n\\-,"#a\xff', "040", " - "], { minLength: 1 });
  const mangle = (text) =>
    text.replace(/[ \t\n\\#]/g, (found) => `\\${found.charCodeAt(0).toString(8).padStart(3, "0")}`);
  const mount = fc.record({
    id: fc.nat(),
    root: name.map((text) => `/${text}`),
    mountPoint: name.map((text) => `/${text}`),
    source: fc.oneof(name, fc.constantFrom("", "-")),
    tags: fc.subarray(["shared:1", "master:22", "unbindable"]),
    context: fc.constantFrom(undefined, "u:r:t:s0", "u:r:t:s0:c1,c2"),
  });
  const lineOf = ({ id, root, mountPoint, source, tags, context }) => {
    const value = context?.includes(",") ? `"${context}"` : context;
    const options = ["rw", 'rootcontext="u:r:x:s0:c3,c4"', ...(value ? [`context=${value}`] : []), "noquota"];
    return `${[id, 1, "8:1", mangle(root), mangle(mountPoint), "rw", ...tags, "-", "xfs", mangle(source), options].join(" ")}\n`;
  };

  it("reads back what the kernel's escaping wrote", () => {
    holds(fc.array(mount), (written) => {
      const read = parseMountinfo(written.map(lineOf).join(""));
      expect(read).toMatchObject(
        written.map(({ id, root, mountPoint, source }) => ({ id, root, mountPoint, source, fsType: "xfs" })),
      );
      expect(read.map(contextOf)).toEqual(written.map(({ context }) => context));
    });
  });

  it("reads the lines around a damaged one", () => {
    holds(mount, damaged(mount.map(lineOf), [...' -\n\\"9']), (good, bad) => {
      const read = parseMountinfo(`${lineOf(good)}${bad}\n${lineOf(good)}`);
      expect([read.at(0).mountPoint, read.at(-1).mountPoint]).toEqual([good.mountPoint, good.mountPoint]);
    });
  });

  describeWith([mounts], "of this kernel", () => {
    const scratch = useScratch();

    it("gives a hostile mount point byte for byte", () => {
      const point = `${scratch().dir()}/a - b\t\\040\n1 1 0:0`;
      mkdirSync(point);
      mountTmpfs(scratch(), point);
      expect(readMounts().filter((found) => found.mountPoint === point)).toMatchObject([{ fsType: "tmpfs" }]);
    });
  });
});

describe("the mark", () => {
  const id = fc.nat(2 ** 31 - 1);
  const statuses = (ownership) =>
    fc
      .dictionary(fc.constantFrom("group", "owner", "label"), fc.constantFrom(...markStatuses))
      .map((others) => ({ ...others, ownership }));
  const pods = fc.record({ since: id, users: fc.option(fc.array(id), { nil: undefined }) });
  const path = fc.oneof(fc.uint8Array(), textOf([...';="\\,]\né', ";unsettled", "\u2028"]));
  const leftover = fc.tuple(
    path.map((bytes) => escapeName(Buffer.from(bytes))),
    id,
    id,
    fc.nat(0o7777),
  );
  /** Each status of `ownership` with the details that it may have. */
  const marks = fc.oneof(
    fc.record({ parts: statuses("interrupted"), pods }, { requiredKeys: ["parts"] }),
    fc.record({ parts: statuses("interrupted"), group: id, setgidRemoved: fc.constant(true) }),
    fc.record({ parts: statuses("sweep"), pods }),
    fc.record(
      { parts: statuses("leftovers"), group: id, owner: id, leftovers: fc.array(leftover) },
      { requiredKeys: ["parts", "leftovers"] },
    ),
  );
  const trustsNothing = { parts: Object.fromEntries(markParts.map((part) => [part, "interrupted"])) };

  it("reads back as it was written", () => {
    holds(marks, (mark) => {
      expect(parseMark(formatMark(mark))).toEqual(mark);
    });
  });

  it.each([
    ["v3:label", { parts: { label: "interrupted" } }],
    [
      "v3:ownership,group;group=2000;unsettled",
      { parts: { ownership: "interrupted", group: "interrupted" }, group: 2000, setgidRemoved: true },
    ],
    [
      "v3:ownership=sweep@17;users=7,8",
      { parts: { ownership: "sweep" }, pods: { since: 17, users: [7, 8] } },
    ],
    [
      'v3:ownership=leftovers;group=9;left=[["a/b",1,2,256]]',
      { parts: { ownership: "leftovers" }, group: 9, leftovers: [["a/b", 1, 2, 0o400]] },
    ],
  ])("keeps the stored form %s", (text, mark) => {
    expect([formatMark(mark), parseMark(text)]).toEqual([text, mark]);
  });

  it.each([
    ["v1:ownership,label", { parts: { ownership: "interrupted", label: "interrupted" } }],
    [
      "v2:ownership=sweep,label@17",
      { parts: { ownership: "sweep", label: "interrupted" }, pods: { since: 17 } },
    ],
    ["v2:ownership=leftovers@0", { parts: { ownership: "leftovers" } }],
  ])("reads the released form %s", (text, mark) => {
    expect(parseMark(text)).toEqual(mark);
  });

  it.each(["", "v3:", "v4:label", "v3:label,", "v3:label\n", "v3:label=done", "v3:label@", "v3:label;new=1"])(
    "takes %j for an interruption of every part",
    (text) => expect(parseMark(text)).toEqual(trustsNothing),
  );

  // On NFS a tenant can write the copy of the mark, and a pattern that backtracks would stop the daemon for good.
  it("takes a long list of users with a damaged end for an interruption", () => {
    expect(parseMark(`v3:ownership=sweep@17;users=${"1".repeat(4000)}x`)).toEqual(trustsNothing);
  });

  it("owes something however it is damaged, and at least each part that it still names", () => {
    holds(fc.oneof(fc.string(), damaged(marks.map(formatMark), [..."v123:,;=@\0 ", "sweep"])), (text) => {
      const owed = Object.keys(parseMark(text).parts);
      const named = text.split(";")[0].match(/ownership|group|owner|label/g) ?? [];
      return owed.length > 0 && named.every((part) => owed.includes(part));
    });
  });
});

describe("escaped names", () => {
  const piece = fc.oneof(
    fc.uint8Array({ maxLength: 3 }),
    fc.string({ unit: "binary", maxLength: 2 }),
    fc.constantFrom(
      "\\",
      "\\x41",
      "x",
      "\u202e",
      "\u2028",
      "\u009b",
      "\ufeff",
      "\ufffd",
      [0xed, 0xa0, 0x80],
      [0xc0, 0x80],
    ),
  );
  const name = fc.array(piece).map((pieces) => Buffer.concat(pieces.map((bytes) => Buffer.from(bytes))));

  it("are reversible, valid Unicode, and free of controls", () => {
    holds(name, (bytes) => {
      const escaped = escapeName(bytes);
      expect(unescapeName(JSON.parse(JSON.stringify(escaped)))).toEqual(bytes);
      expect(escaped).not.toMatch(/[\p{Cc}\p{Cf}\p{Cs}\u2028\u2029]/u);
    });
  });

  it("are reversed by the shell's printf too", () => {
    const names = fc.sample(name, { seed: 1, numRuns: 300 });
    expect(execFileSync("bash", ["-c", 'printf %b "$@"', "-", ...names.map(escapeName)])).toEqual(
      Buffer.concat(names),
    );
  });

  it("leave ordinary names as they are", () => {
    expect(escapeName(Buffer.from("données/日本語 file.txt"))).toBe("données/日本語 file.txt");
  });
});
