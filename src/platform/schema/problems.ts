// Says what is wrong with a request or a config, in volready's words rather than the schema library's.
import * as z from "zod/mini";
import { alternatives } from "../util/format.ts";
import { didYouMean } from "../util/nearest.ts";

export interface Problem {
  path: readonly PropertyKey[];
  message: string;
}

const typeNames: Record<string, string> = {
  string: "text",
  number: "a number",
  int: "a whole number",
  boolean: "true or false",
  array: "a list",
  object: "an object, with keys and values",
  record: "an object, with keys and values",
};
const units: Record<string, string> = { string: " characters", array: " items" };

function bound(side: string, limit: number | bigint, origin: string): string {
  return `must ${origin in units ? "have" : "be"} ${side} ${limit}${units[origin] ?? ""}`;
}

/** For every rule whose schema has no message of its own. */
function defaultMessage(issue: z.core.$ZodRawIssue): string {
  switch (issue.code) {
    case "invalid_type":
      return `must be ${typeNames[issue.expected] ?? issue.expected}`;
    case "invalid_value":
      return `must be ${alternatives(issue.values.map(String))}`;
    case "too_big":
      return bound(issue.inclusive ? "at most" : "less than", issue.maximum, issue.origin);
    case "too_small":
      return bound(issue.inclusive ? "at least" : "more than", issue.minimum, issue.origin);
    default:
      return "is not in a form that this key takes";
  }
}

z.config({ localeError: defaultMessage });

/** Spells a path as people would look for it: `csi[0].listen`. */
export const keyOf = (path: Problem["path"]): string =>
  path
    .map((step, at) => (typeof step === "number" ? `[${step}]` : `${at ? "." : ""}${String(step)}`))
    .join("");

/** Every key that a schema knows, at any depth: `csi`, `csi[].listen` and so on. */
export function keysOf(schema: z.core.$ZodType, above = ""): string[] {
  const { def } = (schema as z.core.$ZodTypes)._zod;
  switch (def.type) {
    case "object":
      return Object.entries(def.shape).flatMap(([name, inner]) => {
        const key = above ? `${above}.${name}` : name;
        return [key, ...keysOf(inner, key)];
      });
    case "array":
      return keysOf(def.element, `${above}[]`);
    case "pipe":
      return [def.in, def.out].flatMap((side) => keysOf(side, above));
    case "union":
      return def.options.flatMap((option) => keysOf(option, above));
    default:
      return "innerType" in def ? keysOf(def.innerType, above) : [];
  }
}

function unknownKey(schema: z.core.$ZodType, path: Problem["path"], name: string): Problem {
  const here = keyOf(path).replace(/\[\d+\]/g, "[]");
  const known = keysOf(schema).map((key) => {
    const dot = key.lastIndexOf(".");
    return { parent: key.slice(0, Math.max(dot, 0)), name: key.slice(dot + 1) };
  });
  const siblings = known.filter(({ parent }) => parent === here).map((key) => key.name);
  const homes = known
    .filter((key) => key.name === name)
    .map(({ parent }) => (parent ? `under ${parent}` : "at the top level"));
  const misplaced = homes.length > 0 && `; it belongs ${alternatives(homes)}`;
  const listed = siblings.length > 0 ? `; the keys here are ${siblings.join(", ")}` : "";
  return {
    path: [...path, name],
    message: `unknown key${misplaced || didYouMean(name, siblings) || listed}`,
  };
}

function explain(schema: z.core.$ZodType, issue: z.core.$ZodIssue): Problem[] {
  const { path, message, input } = issue;
  if (issue.code === "unrecognized_keys") return issue.keys.map((key) => unknownKey(schema, path, key));
  if (input === undefined && (issue.code === "invalid_type" || issue.code === "invalid_value")) {
    return [{ path, message: `is required (${message})` }];
  }
  const isSlip = issue.code === "invalid_value" && typeof input === "string";
  return [{ path, message: message + (isSlip ? didYouMean(input, issue.values.map(String)) : "") }];
}

/** The checked value, or else the first `most` problems with it. */
export function validate<T>(
  schema: z.ZodMiniType<T>,
  input: unknown,
  most: number,
): { value: T; problems?: undefined } | { problems: Problem[] } {
  const parsed = z.safeParse(schema, input, { reportInput: true });
  if (parsed.success) return { value: parsed.data };
  const issues = parsed.error.issues
    .slice(0, most)
    .map((issue) => ("keys" in issue ? { ...issue, keys: issue.keys.slice(0, most) } : issue));
  return { problems: issues.flatMap((issue) => explain(schema, issue)).slice(0, most) };
}
