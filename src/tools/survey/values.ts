// The advice in a form that can be applied: a daemon's config, values for the Helm chart, and claims' annotations.
import { dirname } from "node:path";
import { stringify } from "yaml";
import { version } from "../../package.ts";
import { groupBy } from "../../platform/util/collections.ts";
import { shellWord } from "../../platform/util/escape.ts";
import { defaultKubeletDir } from "../../platform/util/paths.ts";
import { byClaim, needsNri, type SurveyedVolume } from "./volume.ts";

const distinct = (names: (string | false | undefined)[]): string[] =>
  [...new Set(names.filter((name) => typeof name === "string"))].sort();
const unlessEmpty = <T>(list: T[]): T[] | undefined => (list.length > 0 ? list : undefined);

const annotatedKeysOf = (volumes: SurveyedVolume[]): string[] | undefined =>
  unlessEmpty(distinct(volumes.flatMap(({ advice }) => Object.keys(advice?.settings ?? {}))));

/** Helm reads YAML 1.1, where a storage class named `on` or `no` needs quotes. */
const toYaml = (settings: object): string => stringify(settings, { version: "1.1" });

/** No annotation may set a label, so the narrowest choice is a rule for a storage class in some namespaces. */
function labelRulesFor(volumes: SurveyedVolume[]): object[] {
  const labelled = volumes.filter(({ advice }) => advice?.needsLabelByMount);
  return [...groupBy(labelled, ({ storageClass }) => storageClass)].map(([storageClass, own]) => ({
    namespaces: unlessEmpty(distinct(own.map(({ pod }) => pod?.namespace))),
    storageClasses: storageClass && [storageClass],
    label: "pod",
    labelBy: "mount",
  }));
}

/** A driver or a storage class is named only if one of its claims gains. Its other claims get the defaults. */
function settingsFor(volumes: SurveyedVolume[], kubeletDir: string) {
  const gaining = volumes.filter(({ advice }) => advice?.gains);
  const drivers = distinct(gaining.map(({ driver }) => driver)).map((driver) => {
    const own = gaining.filter((volume) => volume.driver === driver);
    // The first rule that matches wins, so one that names no storage class must come last.
    own.sort((a, b) => Number(!a.storageClass) - Number(!b.storageClass));
    return { driver, allowAttributes: annotatedKeysOf(own), rules: unlessEmpty(labelRulesFor(own)) };
  });
  const local = gaining.filter(needsNri);
  const storageClasses = distinct(local.map(({ storageClass }) => storageClass));
  // Every claim of a class is served, and is refused with a warning if its directory is not allowed.
  const served = volumes.filter(({ storageClass = "" }) => storageClasses.includes(storageClass));
  return {
    isEmpty: drivers.length === 0 && storageClasses.length === 0,
    drivers,
    kubeletDir: kubeletDir === defaultKubeletDir ? undefined : kubeletDir,
    nri: storageClasses.length > 0 ? { storageClasses, allowAttributes: annotatedKeysOf(local) } : undefined,
    // Never the root directory, which would allow every path on the node.
    claimDirectories: distinct(
      served.map(({ source, path }) => source === "hostPath" && dirname(path) !== "/" && dirname(path)),
    ),
  };
}

export function configFor(volumes: SurveyedVolume[], nodeKubeletDir: string): string | undefined {
  const { isEmpty, drivers, kubeletDir, nri, claimDirectories } = settingsFor(volumes, nodeKubeletDir);
  if (isEmpty) return undefined;
  const csi = drivers.map(({ driver, ...settings }) => ({ driver, policy: "pod", ...settings }));
  const allowedPaths =
    claimDirectories.length > 0
      ? [`${nodeKubeletDir}/pods/*/volumes/*/*`, ...claimDirectories.map((directory) => `${directory}/*`)]
      : undefined;
  return toYaml({ kubeletDir, allowedPaths, csi: unlessEmpty(csi), nri });
}

/** The chart's values for an image that is named as REPOSITORY[:TAG][@DIGEST]. */
function imageValues(image: string): object {
  const [, repository, tag, digest] = /^(.*?)(?::([\w.-]+))?(?:@(.*))?$/s.exec(image) ?? [];
  return { repository, tag: tag === version ? undefined : tag, digest };
}

export function helmValuesFor(
  volumes: SurveyedVolume[],
  options: { kubeletDir: string; image: string; pullSecret?: string },
): string | undefined {
  const { isEmpty, drivers, kubeletDir, nri, claimDirectories } = settingsFor(volumes, options.kubeletDir);
  if (isEmpty) return undefined;
  return toYaml({
    image: imageValues(options.image),
    imagePullSecrets: options.pullSecret ? [{ name: options.pullSecret }] : undefined,
    kubeletDir,
    drivers: unlessEmpty(
      drivers.map((entry) => (entry.allowAttributes || entry.rules ? entry : entry.driver)),
    ),
    nri,
    localPaths: unlessEmpty(claimDirectories),
  });
}

/** `context` is the kubeconfig's context that was surveyed, if that is not the current one. */
export function annotateCommands(volumes: SurveyedVolume[], context?: string): string[] | undefined {
  const commands = byClaim(volumes).flatMap(([{ pod, advice }]) => {
    const annotations = Object.entries(advice?.settings ?? {}).map(
      ([key, value]) => `volready/${key}=${value}`,
    );
    if (!pod?.claim || annotations.length === 0) return [];
    const where = [
      ...(context ? [`--context=${context}`] : []),
      `--namespace=${pod.namespace}`,
      `pvc/${pod.claim}`,
    ];
    return ["kubectl", "annotate", "--overwrite", ...where, ...annotations].map(shellWord).join(" ");
  });
  return unlessEmpty(commands);
}
