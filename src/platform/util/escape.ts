import { isUtf8 } from "node:buffer";

// Controls, invisible format characters (bidirectional overrides among them) and line separators.
const unsafeCharacters = /[\\\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

const hexBytes = (bytes: Uint8Array): string =>
  Array.from(bytes, (byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");

const escapeText = (text: string): string =>
  text.replace(unsafeCharacters, (found) => (found === "\\" ? "\\\\" : hexBytes(Buffer.from(found))));

/**
 * Makes a name safe for logs, terminals and JSON. A backslash is doubled; each byte of a control
 * character or of invalid UTF-8 becomes `\xNN`. `unescapeName` and `printf %b` reverse it.
 */
export function escapeName(name: string | Buffer): string {
  if (typeof name === "string" || isUtf8(name)) return escapeText(name.toString());
  let escaped = "";
  for (let at = 0; at < name.length; ) {
    const length = [1, 2, 3, 4].find((bytes) => isUtf8(name.subarray(at, at + bytes)));
    const piece = name.subarray(at, at + (length ?? 1));
    escaped += length ? escapeText(piece.toString()) : hexBytes(piece);
    at += piece.length;
  }
  return escaped;
}

/** For text from another machine, whose names should be escaped already. It escapes only what is not. */
export const printable = (text: string): string =>
  text.replace(unsafeCharacters, (found) => (found === "\\" ? found : escapeText(found)));

export function unescapeName(escaped: string): Buffer {
  const bytes = Buffer.from(escaped)
    .toString("latin1")
    .replace(/\\(?:\\|x([0-9a-f]{2}))/g, (_, hex?: string) =>
      hex ? String.fromCharCode(Number.parseInt(hex, 16)) : "\\",
    );
  return Buffer.from(bytes, "latin1");
}

/** A user's text inside a message: escaped, quoted and cut to a readable length. */
export function quote(text: string | Buffer): string {
  const escaped = escapeName(text);
  return `"${escaped.length > 400 ? `${escaped.slice(0, 400)}…` : escaped}"`;
}

/** One word of a command that a user may paste into a shell. */
export const shellWord = (text: string): string =>
  /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
