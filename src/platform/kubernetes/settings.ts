// The settings for one volume, the same under CSI and NRI. Each of these wins over the last: the entry's own, the
// first rule that matches, the volume's attributes, the claim's annotations. Excludes of the operator's always stay.
import type { V1Volume } from "@kubernetes/client-node";
import * as z from "zod/mini";
import {
  type AttributeName,
  attributeNames,
  type Rule,
  type VolumeSettings,
  volumeSettingsSchema,
} from "../config/csi.ts";
import { booleanValue } from "../config/values.ts";
import { limits, type PrepareRequest, parseRequest } from "../schema/request.ts";
import { isRefusal, Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { didYouMean } from "../util/nearest.ts";
import { changePolicyOf, type Pod, runAsUserOf } from "./pod-spec.ts";
import type { PodVolume } from "./pod-volume.ts";

const prefix = "volready/";
const maxIgnoredShown = 5;

const overridesSchema = z.partial(z.extend(volumeSettingsSchema, { track: booleanValue }));
type Overrides = z.infer<typeof overridesSchema>;
type Source = "volume attribute" | "claim's annotation";

/** An entry of `csi`, or the `nri` section. */
type Entry = Rule & Pick<VolumeSettings, "policy"> & { track: boolean; allowAttributes: AttributeName[] };

/** Posts a warning event to the pod. */
export type Warn = (reason: "IgnoredSetting" | "OwnerUnclear", message: string) => void;

export interface Settings extends Pick<Entry, "policy" | "modes" | "owner" | "label" | "track"> {
  idmap: NonNullable<Rule["idmap"]>;
  labelBy: NonNullable<Rule["labelBy"]>;
  isLimited: boolean;
  backgroundAfterSeconds?: number;
  exclude: string[];
}

export interface Given {
  rule?: Rule;
  attributes?: Map<string, string>;
  annotations?: Map<string, string>;
  /** Throw `BadOverride` for a bad value, so that the pod can wait for it to be mended. */
  refusesBadValues?: boolean;
}

/** A fault of one volume's own settings. It says nothing of the driver's other pods. */
export class BadOverride extends Refusal {
  constructor(problem: string) {
    super("invalid-request", problem);
  }
}

/** A key that is unknown, not allowed or has a bad value gets a warning, and costs no other key. */
export function resolveSettings(entry: Entry, given: Given, warn: Warn): Settings {
  const { rule = {}, attributes = new Map(), annotations = new Map() } = given;
  const onBadValue = (problem: string): void => {
    if (given.refusesBadValues) throw new BadOverride(problem);
    warn("IgnoredSetting", `${problem}; the pod starts without it`);
  };
  const read = (pairs: Map<string, string>, source: Source): Overrides => {
    warnOfIgnoredKeys(pairs, source, entry.allowAttributes, warn);
    return readOverrides(pairs, source, entry.allowAttributes, onBadValue);
  };
  const overrides = { ...read(attributes, "volume attribute"), ...read(annotations, "claim's annotation") };

  const ofOperator = [...new Set([...(entry.exclude ?? []), ...(rule.exclude ?? [])])];
  const exclude = [...new Set([...ofOperator, ...(overrides.exclude ?? [])])];
  const isTooLong = exclude.length > limits.excludes;
  if (isTooLong) onBadValue(`${prefix}exclude: with the config's, more than ${limits.excludes} paths`);

  const setting = <Key extends keyof VolumeSettings>(key: Key): Rule[Key] =>
    (overrides as Rule)[key] ?? rule[key] ?? entry[key];
  const [modes, headStart] = [setting("modes"), setting("backgroundAfterSeconds")];
  const isLimited = setting("limit") === "size";
  // A mapping shows another group on every entry, and a head start relies on a root that has kubelet's mode.
  const hasFastStarts = modes !== "needed";
  return {
    policy: setting("policy") ?? entry.policy,
    modes,
    owner: setting("owner"),
    idmap: (hasFastStarts && setting("idmap")) || "off",
    label: rule.label ?? entry.label,
    labelBy: rule.labelBy ?? entry.labelBy ?? "walk",
    isLimited,
    track: isLimited || (overrides.track ?? entry.track),
    backgroundAfterSeconds: hasFastStarts && headStart !== "off" ? headStart : undefined,
    exclude: isTooLong ? ofOperator : exclude,
  };
}

/** What the settings ask of a volume that gets the pod's group. `volumes` are its entries in the pod's `volumes`. */
export function ownershipFor(
  settings: Settings,
  pod: Pod | undefined,
  volumes: V1Volume[],
  warn: Warn,
): Pick<PrepareRequest, "owner" | "policy" | "modes"> {
  const setsOwner = pod !== undefined && settings.owner === "pod";
  const owner = setsOwner ? runAsUserOf(pod, volumes) : undefined;
  if (setsOwner && owner === undefined) {
    const why = "the containers that mount the volume do not all name the same runAsUser";
    warn("OwnerUnclear", `the owner is left as it is: ${why}`);
  }
  const policy = settings.policy === "pod" ? pod && changePolicyOf(pod) : settings.policy;
  return { owner, policy, modes: settings.modes };
}

/** The namespace is the pod's own, never an attribute: the author of an inline volume can write any. */
export async function firstRule(
  rules: Rule[],
  volume: Pick<PodVolume, "pod" | "claim">,
): Promise<Rule | undefined> {
  for (const rule of rules) {
    if (rule.namespaces && !rule.namespaces.includes((await volume.pod()).namespace)) continue;
    if (rule.storageClasses && !rule.storageClasses.includes((await volume.claim())?.storageClass ?? ""))
      continue;
    return rule;
  }
  return undefined;
}

function readOverrides(
  given: Map<string, string>,
  source: Source,
  allowed: AttributeName[],
  onBadValue: (problem: string) => void,
): Overrides {
  const overrides: Overrides = {};
  for (const name of allowed) {
    const text = given.get(prefix + name)?.trim();
    if (text === undefined) continue;
    const value = name === "exclude" ? text.split(",").flatMap((item) => item.trim() || []) : text;
    try {
      Object.assign(overrides, parseRequest(overridesSchema, { [name]: value }));
    } catch (error) {
      if (!isRefusal(error, "invalid-request")) throw error;
      onBadValue(`the ${source} ${prefix}${error.message}`);
    }
  }
  return overrides;
}

/** Tells of each key that is meant for volready and has no effect. Values may be secrets, and are left out. */
function warnOfIgnoredKeys(
  given: Map<string, string>,
  source: Source,
  allowed: AttributeName[],
  warn: Warn,
): void {
  const ignored = [...given.keys()].filter(
    (key) => /^vol-?ready\b/i.test(key) && !allowed.some((name) => key === prefix + name),
  );
  for (const key of ignored.slice(0, maxIgnoredShown)) {
    const known = attributeNames.find((name) => key === prefix + name);
    const hint = didYouMean(key.replace(/^.*[/.]/s, ""), attributeNames).replace("mean ", `mean ${prefix}`);
    const why = known
      ? `allowAttributes in volready's config does not list ${known}`
      : `it is unknown${hint}`;
    warn("IgnoredSetting", `the ${source} ${quote(key)} is ignored: ${why}`);
  }
}
