import { explanationOf, Refusal } from "../../platform/util/errors.ts";

export interface Finding {
  name: string;
  /** `note`: something optional is missing. `warn`: some jobs will fail. `fail`: volready cannot work. */
  status: "ok" | "note" | "warn" | "fail";
  detail: string;
  remedy?: string;
}

export const fine = (name: string, detail: string): Finding => ({ name, status: "ok", detail });

const lacking =
  (status: Finding["status"]) =>
  (name: string, detail: string, remedy: string): Finding => ({ name, status, detail, remedy });

export const note = lacking("note");
export const warn = lacking("warn");
export const fail = lacking("fail");

/** How long the daemon or a filesystem gets to answer. */
export const patienceSeconds = 5;

export function detailAndRemedy(error: unknown): [detail: string, remedy: string] {
  const remedy = error instanceof Refusal && error.fields.remedy;
  return remedy ? [error.problem, remedy] : [explanationOf(error), "mend that, and try again"];
}
