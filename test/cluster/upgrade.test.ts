// The documented Helm commands against the real API server, with no node. helm.test.ts has them with pods that run.
import { join } from "node:path";
import { expect, it } from "vitest";
import { parse } from "yaml";
import manifest from "../../package.json" with { type: "json" };
import { startControlPlane } from "../kubelet/control-plane.ts";
import { kubernetesPrograms } from "../kubelet/node.ts";
import { chart, documentedArguments, helm } from "../packages/helm.ts";
import { hasHistory, lastRelease, releasedBuild } from "../packages/released.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { run } from "../support/run.ts";

describeWith([program("micromamba", "openssl"), hasHistory], "the last release's chart", () => {
  const scratch = useScratch();

  it("is upgraded with its values kept, uninstalled and installed anew", { timeout: 900_000 }, async () => {
    const [released, programs] = await Promise.all([releasedBuild(lastRelease), kubernetesPrograms()]);
    const api = await startControlPlane(scratch(), programs);
    await api.ready;
    const access = `--kubeconfig=${api.adminKubeconfig}`;
    const flags = [access, `--cache-dir=${scratch().dir()}`, "-n=kube-system", "-o=json"];
    const ours = (kinds: string) =>
      JSON.parse(
        run(join(programs, "bin/kubectl"), "get", kinds, "-l=app.kubernetes.io/name=volready", ...flags),
      ).items;

    const values = "--set=drivers={disk.test},fastStarts=true,image.repository=registry.test/volready";
    await helm("install", "volready", join(released, chart), "-n=kube-system", values, access);
    const [before] = ours("daemonsets");
    await helm(...documentedArguments("upgrade"), access);
    const [after] = ours("daemonsets");
    // A DaemonSet that was made anew would take all nodes' pods down at once.
    expect(after.metadata.uid).toBe(before.metadata.uid);
    expect(after.spec.template.spec.containers[0].image).toBe(`registry.test/volready:${manifest.version}`);
    expect(ours("configmaps").map(({ data }) => parse(data["config.yaml"]).csi)).toMatchObject([
      [{ driver: "disk.test", idmap: "group" }],
    ]);

    await helm(...documentedArguments("uninstall"), access);
    expect(ours("daemonsets,configmaps,serviceaccounts,clusterroles,clusterrolebindings")).toEqual([]);
    await helm(...documentedArguments("install"), access);
    expect(ours("daemonsets")).toHaveLength(1);
  });
});
