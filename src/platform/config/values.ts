// Config values as people type them: `threads: "8"` and `passthrough: "true"` read like their unquoted forms.
import * as z from "zod/mini";
import { pathSchema } from "../schema/request.ts";

const booleanWords = new Map([
  ...["true", "yes", "on"].map((word) => [word, true] as const),
  ...["false", "no", "off"].map((word) => [word, false] as const),
]);

const converted = <T>(convert: (text: string) => unknown, schema: z.ZodMiniType<T>) =>
  z.pipe(
    z.transform((value: unknown) => (typeof value === "string" ? convert(value) : value)),
    schema as z.ZodMiniType<T, unknown>,
  );

/** `schema`, also taking a decimal number in quotes. */
export const quotedNumber = <T>(schema: z.ZodMiniType<T>) =>
  converted((text) => (/^\s*-?\d+(\.\d+)?\s*$/.test(text) ? Number(text) : text), schema);

export function wholeNumber(min: number, max: number) {
  const range = `must be a whole number from ${min} to ${max}`;
  return quotedNumber(z.int(range).check(z.gte(min, range), z.lte(max, range)));
}

export function decimalNumber(min: number, max: number) {
  const range = `must be a number from ${min} to ${max}`;
  return quotedNumber(z.number(range).check(z.gte(min, range), z.lte(max, range)));
}

export const booleanValue = converted(
  (text) => booleanWords.get(text.trim().toLowerCase()) ?? text,
  z.boolean("must be true or false"),
);

export const absolutePath = pathSchema.check(z.startsWith("/", "must be an absolute path"));

/** `sun_path` holds 108 bytes, and libuv would silently cut a longer name. */
export const socketPath = absolutePath.check(
  z.refine((path) => Buffer.byteLength(path) <= 107, "must be at most 107 bytes, the limit of a Unix socket"),
);

/** An absolute path in which `*` stands for any part of one name. */
export const pathPattern = absolutePath.check(
  z.refine((pattern) => !pattern.split("/").includes(".."), 'must not hold ".."'),
  z.refine((pattern) => !/\*\*|[?[\]{}]/.test(pattern), 'may use only "*", which matches within one name'),
);
