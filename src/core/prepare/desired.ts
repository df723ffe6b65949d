import { canonicalLabel, labelInPolicy, sharedLabel } from "../../platform/host/selinux.ts";
import { engine } from "../../platform/native/engine.ts";
import { excludeProblem } from "../../platform/schema/exclude.ts";
import { limits, type PrepareRequest } from "../../platform/schema/request.ts";
import { Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import { namesOf } from "../../platform/util/paths.ts";

/** A request with one spelling for everything, so that equal requests stringify equally. */
export interface DesiredState {
  group?: number;
  owner?: number;
  label?: string;
  superPrivileged: boolean;
  policy: "on-root-mismatch" | "always";
  modes: keyof typeof addedModeBits;
  exclude: string[];
  rootOnly: boolean;
  allowOutsideLinks: boolean;
}

/** What a root must have to be trusted. native/ops/desired.h adds the same bits. */
export const addedModeBits = {
  kubelet: { fileBits: 0o660, directoryBits: 0o2770 },
  "kubelet-read-only": { fileBits: 0o440, directoryBits: 0o2550 },
  "keep-private": { fileBits: 0o660, directoryBits: 0o2770 },
  needed: { fileBits: 0o660, directoryBits: 0o2770 },
  keep: { fileBits: 0, directoryBits: 0 },
} as const;

const invalid = (message: string): Refusal => new Refusal("invalid-request", message);

async function resolveId(kind: "group" | "owner", given?: number | string): Promise<number | undefined> {
  if (typeof given !== "string") return given;
  if (/^[-+]?\d+$/.test(given)) {
    const id = Number(given);
    if (/^\d/.test(given) && id <= limits.maxId) return id;
    throw invalid(`${kind} ${given} is out of range; use a name or a number from 0 to ${limits.maxId}`);
  }
  const id = await (kind === "group" ? engine().findGroup(given) : engine().findUser(given));
  if (id !== undefined) return id;
  throw invalid(`${kind} ${quote(given)} is not known on this machine; use its number`);
}

function resolveExclude(path: string): string {
  const problem = excludeProblem(path);
  if (problem) throw invalid(`exclude ${quote(path)} ${problem}`);
  return namesOf(path).join("/");
}

export async function resolveDesiredState(
  request: Partial<PrepareRequest>,
  { allowNone = false }: { allowNone?: boolean } = {},
): Promise<DesiredState> {
  const asksOwnership = request.group !== undefined || request.owner !== undefined;
  if (!asksOwnership && request.label === undefined && !allowNone) {
    throw invalid("nothing was asked for; give a group, an owner or a label");
  }
  if (!asksOwnership && (request.modes ?? "keep") !== "keep") {
    throw invalid(`modes ${request.modes} go with a group or an owner; give one, or leave modes out`);
  }
  if (request.shared && request.label === undefined)
    throw invalid("shared changes a label; give the label too");

  const superPrivileged = request.processType === "spc_t";
  let label = request.label === undefined ? undefined : canonicalLabel(request.label);
  if (label && request.shared) label = sharedLabel(label);
  if (label && !superPrivileged) label = labelInPolicy(label);

  return {
    group: await resolveId("group", request.group),
    owner: await resolveId("owner", request.owner),
    label,
    superPrivileged,
    policy: request.policy?.toLowerCase() === "always" ? "always" : "on-root-mismatch",
    modes: request.modes ?? (request.group === undefined ? "keep" : "kubelet"),
    exclude: [...new Set(request.exclude?.map(resolveExclude))].sort(),
    rootOnly: request.rootOnly ?? false,
    allowOutsideLinks: request.allowOutsideLinks ?? false,
  };
}
