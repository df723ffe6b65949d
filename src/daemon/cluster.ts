import { isDeepStrictEqual } from "node:util";
import type { Logger } from "pino";
import { kubernetesOf } from "../platform/config/csi.ts";
import type { Config } from "../platform/config/schema.ts";
import { type Cluster, connectCluster } from "../platform/kubernetes/cluster.ts";

/** The way to the API server for tracking and for NRI. It is made at first use, and anew after a reload changes it. */
export function sharedCluster(config: Config, log: Logger): { current(): Cluster; close(): void } {
  let made: { settings: unknown; cluster: Cluster } | undefined;
  return {
    current() {
      const settings = kubernetesOf(config);
      if (made && isDeepStrictEqual(made.settings, settings)) return made.cluster;
      made?.cluster.close();
      made = { settings, cluster: connectCluster(config, log) };
      return made.cluster;
    },
    close: () => made?.cluster.close(),
  };
}
