// Plays the scripts on the real daemon between faked edges. After a change that is meant, `scripts/test FILE --update`
// writes the transcripts anew. Read their diff before you commit it.
import { readdirSync } from "node:fs";
import { basename, join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { bundle } from "../bundle.ts";
import { search } from "../run.ts";

const names = readdirSync(join(import.meta.dirname, "scripts")).map((file) => basename(file, ".ts"));
let texts: Record<string, string>;
beforeAll(async () => {
  texts = await search(await bundle("transcripts"));
});

it.each(names)("the scripts on %s give their transcripts", async (name) => {
  expect(texts[name]).not.toContain("FAULT");
  await expect(texts[name]).toMatchFileSnapshot(`expected/${name}.txt`);
});
