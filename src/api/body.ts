import { isUtf8 } from "node:buffer";
import { messageOf, Refusal } from "../errors.ts";
import { escapeName } from "../escape.ts";

/** Reads any body as JSON, whatever its declared type: `curl -d` calls it a form. */
export function parseBody(bytes: Buffer): unknown {
  if (bytes.length === 0) return undefined;
  if (!isUtf8(bytes)) throw new Refusal("invalid-request", "the body is not UTF-8; send JSON in UTF-8");
  try {
    return JSON.parse(bytes.toString().replace(/^\uFEFF/, ""));
  } catch (error) {
    throw new Refusal("invalid-request", `the body is not JSON: ${escapeName(messageOf(error))}`);
  }
}
