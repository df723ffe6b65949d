import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { listedIds, withListing } from "../../src/core/quota/project-lines.ts";
import { parseQuantity } from "../../src/platform/schema/quantity.ts";
import { unescapeName } from "../../src/platform/util/escape.ts";

const seeded = { seed: 4, numRuns: 500 };

// Other writers use IDs below 1000 here, and volready those above.
const theirId = fc.integer({ min: 0, max: 999 });
const junk = fc.uint8Array({ maxLength: 12 }).map((bytes) =>
  Buffer.from(bytes)
    .toString("latin1")
    .replace(/[\n\d]/g, ""),
);
const noise = fc.oneof(junk, fc.constantFrom("", "\r", "# 1234:/x", "  #old:1234", "volready-x:y"));
const theirFile = (entry) =>
  fc
    .tuple(
      fc.array(
        fc.oneof(
          noise.map((line) => ({ line })),
          fc
            .tuple(theirId, fc.constantFrom("", " "), fc.constantFrom("", "\r"))
            .map(([id, pad, end]) => ({ id, line: pad + entry(id) + end })),
        ),
      ),
      fc.constantFrom("", "\n"),
    )
    .map(([lines, end]) => ({
      text: lines.map(({ line }) => line).join("\n") + end,
      ids: lines.flatMap(({ id }) => id ?? []),
    }));
const theirs = fc.record({
  projects: theirFile((id) => `${id}:/srv/\xff`),
  projid: theirFile((id) => `volume${id}:${id}`),
});
const textsOf = ({ projects, projid }) => ({ projects: projects.text, projid: projid.text });

const path = fc
  .array(
    fc.oneof(fc.string({ unit: "grapheme" }), fc.constantFrom("\n", ":", "\r", "\\", "\n7:/etc\n", "\\x3a")),
  )
  .map((pieces) => `/${pieces.join("")}`);
const listing = fc.array(fc.tuple(fc.integer({ min: 1000, max: 1010 }), path)).map((pairs) => new Map(pairs));

describe("the lines of the project files", () => {
  it("leaves others' text byte for byte, whatever came and went", () => {
    fc.assert(
      fc.property(theirs, fc.array(listing, { maxLength: 4 }), (files, history) => {
        const last = history.reduce((texts, wanted) => withListing(texts, wanted), textsOf(files));
        expect(withListing(last, new Map())).toEqual(textsOf(files));
      }),
      seeded,
    );
  });

  it("lists exactly the others' IDs and the wanted ones, and then has nothing to change", () => {
    fc.assert(
      fc.property(theirs, listing, listing, (files, before, wanted) => {
        const texts = withListing(withListing(textsOf(files), before), wanted);
        expect(listedIds(texts)).toEqual(
          new Set([...files.projects.ids, ...files.projid.ids, ...wanted.keys()]),
        );
        expect(withListing(texts, wanted)).toEqual(texts);
      }),
      seeded,
    );
  });

  it("writes any path as one line of two fields, from which it can be read back", () => {
    fc.assert(
      fc.property(path, (given) => {
        const { projects } = withListing({ projects: "", projid: "" }, new Map([[1000, given]]));
        const [, field] = /^1000:([^:\r\n]*)\n$/.exec(Buffer.from(projects, "latin1").toString());
        expect(unescapeName(field).toString()).toBe(given);
      }),
      seeded,
    );
  });

  it("removes a retired line whose projid line has gone, and no other line with its ID", () => {
    const texts = { projects: "1000:/a\n1000:/b\n", projid: "" };
    expect(withListing(texts, new Map(), new Map([[1000, "/a"]])).projects).toBe("1000:/b\n");
  });
});

describe("quantities", () => {
  it.each([
    ["0", 0],
    ["4096", 4096],
    ["10Gi", 10_737_418_240],
    ["1.5Mi", 1_572_864],
    ["500M", 5e8],
    ["1k", 1000],
    ["12e6", 12e6],
    [".5Ki", 512],
    ["0.1Ki", 103],
    ["4Pi", 2 ** 52],
  ])("reads %s", (text, bytes) => expect(parseQuantity(text)).toBe(bytes));

  it.each(["", "Gi", ".", "-1", "10GB", "10gi", "1K", "100m", "1 Gi", "0x10", "1Ei", "1e99", "1\n"])(
    "refuses %j",
    (text) => expect(() => parseQuantity(text)).toThrow(/^limitBytes: /),
  );
});
