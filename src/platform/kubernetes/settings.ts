// The settings for one volume. Each of these wins over the last: the entry's own, the first rule that
// matches, the volume's attributes, the claim's annotations. Excludes of the operator's always stay.
import * as z from "zod/mini";
import {
  type AttributeName,
  attributeNames,
  type Rule,
  type VolumeSettings,
  volumeSettingsSchema,
} from "../config/csi.ts";
import { booleanValue } from "../config/values.ts";
import { limits, parseRequest } from "../schema/request.ts";
import { isRefusal, Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { didYouMean } from "../util/nearest.ts";
import type { PodVolume } from "./pod-volume.ts";

const prefix = "volready/";
const maxIgnoredShown = 5;

const overridesSchema = z.partial(z.extend(volumeSettingsSchema, { track: booleanValue }));

/** What a volume's attributes, or a claim's annotations, ask for. */
export type Overrides = z.infer<typeof overridesSchema>;
export type OverrideSource = "volume attribute" | "claim's annotation";

/** A fault of one volume's own settings. It says nothing of the driver's other pods. */
export class BadOverride extends Refusal {
  constructor(problem: string) {
    super("invalid-request", problem);
  }
}

/** Throws `BadOverride` for a bad value: going on without it could widen what it was meant to protect. */
export function readOverrides(
  given: Map<string, string>,
  source: OverrideSource,
  allowed: AttributeName[],
): Overrides {
  const values = allowed.flatMap((name) => {
    const text = given.get(prefix + name)?.trim();
    if (text === undefined) return [];
    return [[name, name === "exclude" ? text.split(",").flatMap((item) => item.trim() || []) : text]];
  });
  try {
    return parseRequest(overridesSchema, Object.fromEntries(values));
  } catch (error) {
    if (!isRefusal(error, "invalid-request")) throw error;
    throw new BadOverride(`the ${source} ${prefix}${error.message}`);
  }
}

/** A sentence for each key that is meant for volready and has no effect. Values may be secrets, and are left out. */
export function ignoredOverrides(
  given: Map<string, string>,
  source: OverrideSource,
  allowed: AttributeName[],
): string[] {
  return [...given.keys()]
    .filter((key) => /^vol-?ready\b/i.test(key) && !allowed.some((name) => key === prefix + name))
    .slice(0, maxIgnoredShown)
    .map((key) => {
      const known = attributeNames.find((name) => key === prefix + name);
      const hint = didYouMean(key.replace(/^.*[/.]/s, ""), attributeNames).replace("mean ", `mean ${prefix}`);
      const why = known
        ? `allowAttributes in volready's config does not list ${known}`
        : `it is unknown${hint}`;
      return `the ${source} ${quote(key)} is ignored: ${why}`;
    });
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

export function settingsFor(
  config: Rule & Pick<VolumeSettings, "policy">,
  rule: Rule = {},
  overrides: Overrides = {},
) {
  const exclude = [...new Set([config, rule, overrides].flatMap((layer) => layer.exclude ?? []))];
  if (exclude.length > limits.excludes) {
    throw new BadOverride(`${prefix}exclude: with the config's, more than ${limits.excludes} paths`);
  }
  const headStart =
    overrides.backgroundAfterSeconds ?? rule.backgroundAfterSeconds ?? config.backgroundAfterSeconds;
  return {
    policy: overrides.policy ?? rule.policy ?? config.policy,
    modes: overrides.modes ?? rule.modes ?? config.modes,
    owner: overrides.owner ?? rule.owner ?? config.owner,
    idmap: overrides.idmap ?? rule.idmap ?? config.idmap ?? "off",
    label: rule.label ?? config.label,
    labelBy: rule.labelBy ?? config.labelBy ?? "walk",
    limit: overrides.limit ?? rule.limit ?? config.limit ?? "off",
    backgroundAfterSeconds: headStart === "off" ? undefined : headStart,
    exclude,
  };
}
