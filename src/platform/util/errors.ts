import { escapeName, quote } from "./escape.ts";

/** Each way to refuse a request, with its HTTP status and the CLI's exit status. */
export const refusalKinds = {
  "invalid-request": { http: 400, exit: 2 },
  "forbidden-path": { http: 403, exit: 2 },
  "not-found": { http: 404, exit: 2 },
  conflict: { http: 409, exit: 75 },
  "too-large": { http: 413, exit: 2 },
  unsupported: { http: 422, exit: 2 },
  busy: { http: 429, exit: 75 },
  unavailable: { http: 503, exit: 75 },
} as const;

export type RefusalCode = keyof typeof refusalKinds;

/** What a caller may want to act on, without reading the message. */
interface RefusalFields {
  /** The way out, for people. */
  remedy?: string;
  /** The path that was refused, unescaped. */
  path?: string;
  /** The system error behind it, such as `ENOENT`. */
  errno?: string;
  /** The ID of the job that is in the way. */
  job?: string;
  /** The config key of the limit that was reached. */
  limit?: string;
}

/** A request that was turned down with nothing changed. Its message is the problem, then the remedy. */
export class Refusal extends Error {
  override readonly name = "Refusal";

  constructor(
    readonly code: RefusalCode,
    readonly problem: string,
    readonly fields: RefusalFields = {},
  ) {
    super(fields.remedy ? `${problem}; ${fields.remedy}` : problem);
  }

  toJSON(): { error: { code: RefusalCode; message: string } } {
    return { error: { code: this.code, message: this.message } };
  }
}

/** A change of a mount failed, and the volume is no longer to be found at its path. */
export class MountLost extends Refusal {
  constructor(path: string, cause: unknown) {
    super("unavailable", `the mount at ${quote(path)} could not be put back (${explanationOf(cause)})`, {
      remedy: "it must be mounted again",
    });
  }
}

export const isRefusal = (error: unknown, ...codes: RefusalCode[]): error is Refusal =>
  error instanceof Refusal && codes.includes(error.code);

/** The `code` of a system error, from Node or from the addon. */
export function errnoOf(error: unknown): string | undefined {
  const code = (error as { code?: unknown } | null)?.code;
  return typeof code === "string" && /^E[A-Z0-9]+$/.test(code) ? code : undefined;
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** An error's message, safe to print. A refusal's is escaped already. */
export const explanationOf = (error: unknown): string =>
  error instanceof Refusal ? error.message : escapeName(messageOf(error));
