// The settings that the surveyed volumes call for, as a daemon's config and as values for the Helm chart.
import { dirname } from "node:path";
import { stringify } from "yaml";
import { version } from "../../package.ts";
import { defaultKubeletDir } from "../../platform/util/paths.ts";
import { headStartSeconds, needsNri, type SurveyedVolume } from "./volume.ts";

const distinct = (names: (string | false | undefined)[]): string[] =>
  [...new Set(names.filter((name) => typeof name === "string"))].sort();
const unlessEmpty = <T>(list: T[]): T[] | undefined => (list.length > 0 ? list : undefined);

/** Helm reads YAML 1.1, where a storage class named `on` or `no` needs quotes. */
const toYaml = (settings: object): string => stringify(settings, { version: "1.1" });

const hasPrivateEntries = ({ riskCounts }: SurveyedVolume): boolean =>
  Boolean(riskCounts?.["private-directory"] || riskCounts?.["private-file"]);
const isSwept = ({ strategy }: SurveyedVolume): boolean => strategy === "swept";
const takesLabelByMount = ({ labelByMount }: SurveyedVolume): boolean => labelByMount === true;

function adviceFor(volumes: SurveyedVolume[], kubeletDir: string) {
  const drivers = distinct(volumes.map(({ driver }) => driver)).map((driver) => {
    const own = volumes.filter((volume) => volume.driver === driver);
    return { driver, own, modes: own.some(hasPrivateEntries) ? "keep-private" : undefined };
  });
  const served = volumes.filter((volume) => needsNri(volume) && volume.storageClass);
  const storageClasses = distinct(served.map(({ storageClass }) => storageClass));
  return {
    isEmpty: drivers.length === 0 && served.length === 0,
    drivers,
    kubeletDir: kubeletDir === defaultKubeletDir ? undefined : kubeletDir,
    nri: served.length > 0 ? { storageClasses } : undefined,
    // Never the root directory, which would allow every path on the node.
    claimDirectories: distinct(
      served.map(({ source, path }) => source === "hostPath" && dirname(path) !== "/" && dirname(path)),
    ),
  };
}

export function configFor(volumes: SurveyedVolume[], nodeKubeletDir: string): string | undefined {
  const { isEmpty, drivers, kubeletDir, nri, claimDirectories } = adviceFor(volumes, nodeKubeletDir);
  if (isEmpty) return undefined;
  const csi = drivers.map(({ driver, own, modes }) => ({
    driver,
    policy: "pod",
    modes,
    ...(own.some(isSwept) && { backgroundAfterSeconds: headStartSeconds }),
    ...(own.some(takesLabelByMount) && { label: "pod", labelBy: "mount" }),
  }));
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
  const { isEmpty, drivers, kubeletDir, nri, claimDirectories } = adviceFor(volumes, options.kubeletDir);
  if (isEmpty) return undefined;
  const fastStarts = volumes.some(isSwept) || undefined;
  const unmapped = distinct(volumes.map(({ mappingRisk, pod }) => mappingRisk && pod?.namespace));
  return toYaml({
    image: imageValues(options.image),
    imagePullSecrets: options.pullSecret ? [{ name: options.pullSecret }] : undefined,
    kubeletDir,
    drivers: unlessEmpty(drivers.map(({ driver, modes }) => (modes ? { driver, modes } : driver))),
    fastStarts,
    rules: fastStarts && unmapped.length > 0 ? [{ namespaces: unmapped, idmap: "off" }] : undefined,
    selinux: volumes.some(takesLabelByMount) || undefined,
    nri,
    localPaths: unlessEmpty(claimDirectories),
  });
}
