import { type Document, isMap, isNode, isScalar, isSeq, LineCounter, parseAllDocuments, visit } from "yaml";
import * as z from "zod/mini";
import { keyOf, type Problem, validate } from "../schema/problems.ts";
import { messageOf, Refusal } from "../util/errors.ts";
import { escapeName, quote } from "../util/escape.ts";
import { csiConfigProblems } from "./csi.ts";
import { nriConfigProblems } from "./nri.ts";
import { type Config, configSchema } from "./schema.ts";

const maxProblemsShown = 10;

/** Checks a config's text. A refusal names each bad key with its line. */
export function parseConfig(text: string, file: string): Config {
  const lineCounter = new LineCounter();
  const placed = (offset: number, message: string): string =>
    `${quote(file)}, line ${lineCounter.linePos(offset).line}: ${escapeName(message.slice(0, 400))}`;
  const refuse = (offset: number, message: string): Refusal =>
    new Refusal("invalid-request", placed(offset, message));

  const source = text.replace(/\r\n?/g, "\n");
  const documents = parseAllDocuments(source, {
    lineCounter,
    prettyErrors: false,
    merge: true,
    logLevel: "silent",
  });
  const [syntaxError] = documents.flatMap(({ errors }) => errors);
  if (source.includes("\0")) throw refuse(source.indexOf("\0"), "holds a NUL byte; save the file as UTF-8");
  if (syntaxError) {
    const line = lineAt(source, syntaxError.pos[0]);
    const cause = line.includes("\u00A0") ? "a no-break space is no space to YAML" : syntaxError.message;
    throw refuse(syntaxError.pos[0], `${cause}${line}`);
  }
  const [document, second] = documents.filter(
    ({ contents }) => contents && !(isScalar(contents) && contents.value === null),
  );
  if (second) throw refuse(second.range[0], "a second document starts here; keep all keys in one");
  if (!document) return z.parse(configSchema, {});
  if (!isMap(document.contents)) throw refuse(document.range[0], 'expected lines of the form "key: value"');
  // A byte that could not be decoded does no harm in a comment. In a value it would name another path.
  visit(document, {
    Scalar(_, { value, range }) {
      if (String(value).includes("\uFFFD"))
        throw refuse(range?.[0] ?? 0, "not valid UTF-8; save the file as UTF-8");
    },
  });

  let checked: ReturnType<typeof validate<Config>>;
  try {
    checked = validate(configSchema, blankEmptyKeys(document.toJS()), maxProblemsShown);
  } catch (error) {
    throw new Refusal("invalid-request", `${quote(file)}: ${escapeName(messageOf(error).slice(0, 400))}`);
  }
  const problems: Problem[] = checked.problems ?? [
    ...csiConfigProblems(checked.value),
    ...nriConfigProblems(checked.value),
  ];
  if (!checked.problems && problems.length === 0) return checked.value;
  const lines = problems
    .map(({ path, message }) => ({ offset: offsetOf(document, path), text: `${keyOf(path)}: ${message}` }))
    .sort((a, b) => a.offset - b.offset)
    .slice(0, maxProblemsShown)
    .map(({ offset, text }) => placed(offset, text));
  throw new Refusal("invalid-request", lines.join("; "));
}

/** Left out, these allow or match more than any list would. */
const narrowingKeys = ["allowedPaths", "namespaces", "storageClasses"];

/** A key whose contents were all commented out reads as absent, unless that would widen its effect. */
function blankEmptyKeys(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(blankEmptyKeys);
  if (typeof value !== "object" || value === null) return value;
  // The key itself stays, so that a misspelt one is still reported.
  return Object.fromEntries(
    Object.entries(value).map(([key, inner]) => [
      key,
      inner === null && !narrowingKeys.includes(key) ? undefined : blankEmptyKeys(inner),
    ]),
  );
}

function lineAt(source: string, offset: number): string {
  const line = source
    .slice(source.lastIndexOf("\n", offset - 1) + 1)
    .split("\n", 1)[0]
    ?.trim();
  return line ? `, in "${line}"` : "";
}

/** Where the key at `path` stands, or else the nearest one above it that exists. */
function offsetOf(document: Document, path: Problem["path"]): number {
  let node: unknown = document.contents;
  let offset = 0;
  for (const step of path) {
    let marker: unknown;
    if (isMap(node)) {
      const pair = node.items.find(({ key }) => isScalar(key) && String(key.value) === step);
      [marker, node] = [pair?.key, pair?.value];
    } else if (isSeq(node)) {
      marker = node = node.items[Number(step)];
    }
    if (!isNode(marker)) break;
    offset = marker.range?.[0] ?? offset;
  }
  return offset;
}
