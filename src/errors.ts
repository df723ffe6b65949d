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

/** A request that was turned down with nothing changed. The message names the cause and the way out. */
export class Refusal extends Error {
  override readonly name = "Refusal";

  constructor(
    readonly code: RefusalCode,
    message: string,
  ) {
    super(message);
  }

  toJSON(): { error: { code: RefusalCode; message: string } } {
    return { error: { code: this.code, message: this.message } };
  }
}

/** The `code` of a system error, from Node or from the addon. */
export function errnoOf(error: unknown): string | undefined {
  const code = (error as { code?: unknown } | null)?.code;
  return typeof code === "string" && /^E[A-Z0-9]+$/.test(code) ? code : undefined;
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
