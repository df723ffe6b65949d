// What the chart renders. test/cluster installs it.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { parse } from "yaml";
import * as z from "zod/mini";
import manifest from "../../package.json" with { type: "json" };
import { configKeys } from "../../src/platform/config/schema.ts";
import { runCli } from "../support/cli.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { projectRoot } from "../support/run.ts";
import { chart, helm, render } from "./helm.ts";

const driver = "example.csi.test";
const drivers = [driver];

describeWith([program("micromamba")], "the chart", () => {
  const scratch = useScratch();

  /** The rendered config, as the daemon understands it. */
  async function configFor(values: object) {
    const file = join(scratch().dir(), "config.yaml");
    writeFileSync(file, (await render({ drivers, ...values })).config);
    const { status, stdout, stderr } = await runCli(["serve", "--check", "--config", file], {
      env: { VOLREADY_STATE_DIR: undefined },
    });
    expect(status, stderr).toBe(0);
    return parse(stdout);
  }
  const propagationIn = (container) =>
    container.volumeMounts.find(({ name }) => name === "kubelet").mountPropagation;

  it("passes helm lint, and has the package's version", async () => {
    await helm("lint", "--strict", chart, "--set", `drivers={${driver}}`);
    const { version } = manifest;
    expect(parse(await helm("show", "chart", chart))).toMatchObject({ version, appVersion: version });
  });

  it("gives kubelet's own outcome by default, and without readDevices has no privileged container", async () => {
    const { config, daemon, guard, objects } = await render({ drivers, readDevices: false });
    expect(parse(config).csi).toEqual([{ driver, policy: "pod" }]);
    expect(await configFor({})).toMatchObject({ metrics: { listen: `:${daemon.ports[0].containerPort}` } });
    for (const container of [daemon, guard]) {
      expect(container.securityContext).not.toHaveProperty("privileged");
      expect(container.securityContext.capabilities.drop).toEqual(["ALL"]);
      expect(propagationIn(container)).toBe("HostToContainer");
    }
    expect(Object.keys(objects).sort().join()).toBe(
      "ClusterRole,ClusterRoleBinding,ConfigMap,DaemonSet,ServiceAccount",
    );
  });

  it("lets only the daemon read the node's disks, and not change its mounts for that", async () => {
    const { daemon, guard } = await render({ drivers });
    expect(daemon.securityContext.privileged).toBe(true);
    expect(daemon.volumeMounts).toContainEqual({ name: "dev", mountPath: "/host/dev", readOnly: true });
    expect(propagationIn(daemon)).toBe("HostToContainer");
    expect(guard.volumeMounts.map(({ name }) => name)).toEqual(["config", "kubelet"]);
  });

  it("serves local volumes with no driver and no privilege, and mounts only what they need", async () => {
    const storage = "/var/lib/rancher/k3s/storage";
    const values = { drivers: [], nri: { storageClasses: ["local-path"] }, localPaths: [`${storage}/`] };
    const hostPathsOf = ({ pod }) => pod.volumes.flatMap(({ hostPath }) => hostPath?.path ?? []).sort();
    const plain = await render(values);
    expect(hostPathsOf(plain)).toEqual(["/var/lib/kubelet", storage, "/var/lib/volready", "/var/run/nri"]);
    // The guard must see the daemon's process and its pulse.
    expect(plain.pod.shareProcessNamespace).toBe(true);
    expect(plain.guard.volumeMounts).toContainEqual({
      name: "run",
      mountPath: "/run/volready",
      readOnly: true,
    });
    expect(plain.daemon.securityContext).not.toHaveProperty("privileged");
    expect(plain.objects.ClusterRole.rules.flatMap(({ resources }) => resources)).not.toContain("csidrivers");

    const limited = { ...values, nri: { ...values.nri, limit: "size" } };
    expect(hostPathsOf(await render(limited))).toEqual(["/etc", ...hostPathsOf(plain)]);
    expect(await configFor(limited)).toMatchObject({
      allowedPaths: ["/var/lib/kubelet/pods/*/volumes/*/*", `${storage}/*`],
      nri: { storageClasses: ["local-path"], limit: "size", modes: "needed" },
      quota: { mode: "auto" },
    });
  });

  it("pins both containers to a digest, and passes pull secrets on", async () => {
    const digest = `sha256:${"a".repeat(64)}`;
    const imagePullSecrets = [{ name: "registry" }];
    const { pod, daemon, guard } = await render({ drivers, image: { digest }, imagePullSecrets });
    expect([daemon.image, guard.image]).toEqual(
      Array(2).fill(`localhost/volready:${manifest.version}@${digest}`),
    );
    expect(pod.imagePullSecrets).toEqual(imagePullSecrets);
  });

  it("may use the privileged SCC on OpenShift, and nowhere else", async () => {
    const sccRules = async (values: object, ...flags: string[]) =>
      (await render({ drivers, ...values }, ...flags)).objects.ClusterRole.rules.filter(({ apiGroups }) =>
        apiGroups.includes("security.openshift.io"),
      );
    const use = [
      { resources: ["securitycontextconstraints"], resourceNames: ["privileged"], verbs: ["use"] },
    ];
    expect(await sccRules({ openshift: true })).toMatchObject(use);
    expect(await sccRules({}, "--api-versions", "security.openshift.io/v1")).toMatchObject(use);
    expect(await sccRules({})).toEqual([]);
  });

  it("knows the name of every key of the config", () => {
    const { definitions, properties } = JSON.parse(
      readFileSync(join(projectRoot, chart, "values.schema.json"), "utf8"),
    );
    const config = z.toJSONSchema(configKeys, { io: "input", unrepresentable: "any" }).properties;
    const pairs = [
      [properties.config, { properties: config }],
      ...["limits", "quota", "kubernetes"].map((key) => [properties.config.properties[key], config[key]]),
      [definitions.entry, config.csi.items],
      [definitions.rules.items, config.csi.items.properties.rules.items],
      [properties.nri, config.nri],
      [properties.nri.properties.rules.items, config.nri.properties.rules.items],
    ];
    for (const [inChart, inDaemon] of pairs) {
      expect(Object.keys(inChart.properties).sort()).toEqual(Object.keys(inDaemon.properties).sort());
    }
  });

  it("may write nothing but events, and keeps the token from the guard", async () => {
    const { objects, pod, guard } = await render({ drivers });
    const writing = objects.ClusterRole.rules.filter(({ verbs }) =>
      verbs.some((verb) => !["get", "list", "watch"].includes(verb)),
    );
    expect(writing.flatMap(({ resources }) => resources)).toEqual(["events"]);
    expect(pod.automountServiceAccountToken).toBe(false);
    expect(guard.volumeMounts.map(({ name }) => name)).not.toContain("credentials");
  });

  it("has the guard remove a startup taint too, unless a driver's pods must wait", async () => {
    const values = { drivers, startupTaint: true, tolerations: [] };
    const { pod, guard } = await render(values);
    expect((await configFor(values)).kubernetes).toMatchObject({ startupTaint: "volready/not-ready" });
    expect(pod.tolerations).toEqual([{ key: "volready/not-ready", operator: "Exists" }]);
    expect(guard.command).toContain("--startup-taint=volready/not-ready");
    expect(guard.volumeMounts.map(({ name }) => name)).toContain("credentials");

    const closed = await render({ ...values, csi: { onFailure: "fail" } });
    expect(JSON.stringify(closed.guard)).not.toMatch(/taint|credentials/);
    const old = await render(values, "--kube-version", "1.29.0");
    expect(old.objects).not.toHaveProperty("ValidatingAdmissionPolicy");
  });

  it("gives its containers the SELinux type that is chosen", async () => {
    const typeWith = async (values: object) =>
      (await render({ drivers, ...values })).pod.securityContext.seLinuxOptions.type;
    expect([await typeWith({}), await typeWith({ seLinuxType: "super_t" })]).toEqual(["spc_t", "super_t"]);
  });

  it("turns on both fast starts with one value", async () => {
    expect((await configFor({ fastStarts: true })).csi).toMatchObject([
      { driver, policy: "pod", backgroundAfterSeconds: 0.5, idmap: "group" },
    ]);
  });

  it("labels by mount with one value, and only then sees the node's SELinux files", async () => {
    expect((await configFor({ selinux: true })).csi).toMatchObject([{ label: "pod", labelBy: "mount" }]);
    const selinuxPaths = async (values: object) =>
      (await render({ drivers, ...values })).daemon.volumeMounts
        .map(({ mountPath }) => mountPath)
        .filter((path) => path.endsWith("/selinux"));
    expect(await selinuxPaths({ selinux: true })).toEqual(["/sys/fs/selinux", "/etc/selinux"]);
    expect(await selinuxPaths({ fastStarts: true })).toEqual([]);
  });

  it.each([
    [{ fastStarts: true }, true],
    [{ selinux: true }, true],
    [{ rules: [{ namespaces: ["trial"], label: "pod", labelBy: "mount" }] }, true],
    [{ csi: { idmap: "group-and-owner" } }, true],
    [{ csi: { allowAttributes: ["idmap"] } }, true],
    [{ rules: [{ namespaces: ["trial"], idmap: "group" }] }, true],
    [{ drivers: ["other.csi.test", { driver, idmap: "group" }] }, true],
    [{ fastStarts: true, csi: { idmap: "off" } }, false],
    // As Helm reads a bare `off`.
    [{ fastStarts: true, csi: { idmap: false } }, false],
    [{ csi: { backgroundAfterSeconds: 1 } }, false],
  ])("is privileged only where a mount may be changed: %j", async (values, privileged) => {
    const { daemon, guard } = await render({ drivers, readDevices: false, ...values });
    expect(daemon.securityContext.privileged ?? false).toBe(privileged);
    expect(propagationIn(daemon)).toBe(privileged ? "Bidirectional" : "HostToContainer");
    expect(daemon.volumeMounts.some(({ mountPath }) => mountPath === "/dev")).toBe(privileged);
    expect(guard.securityContext).not.toHaveProperty("privileged");
    await configFor(values);
  });

  it("passes rules and other config through, and mounts kubelet's directory where it is", async () => {
    const kubeletDir = "/var/snap/microk8s/common/var/lib/kubelet";
    const values = {
      drivers: [driver, { driver: "other.csi.test", onFailure: "continue" }],
      kubeletDir: `${kubeletDir}/`,
      rules: [{ storageClasses: ["database"], modes: "keep-private" }],
      csi: { onFailure: "fail" },
      config: { maxCallsPerSecond: 2_000_000, limits: { walks: 8 } },
      projectQuotas: true,
    };
    expect(await configFor(values)).toMatchObject({
      ...values.config,
      allowedPaths: [expect.stringContaining(`${kubeletDir}/pods`)],
      quota: { mode: "auto", projectsFile: "/host/etc/projects" },
      csi: [
        { driver, onFailure: "fail", rules: values.rules },
        { driver: "other.csi.test", onFailure: "continue", rules: values.rules },
      ],
    });
    const { pod, daemon } = await render(values);
    expect(pod.volumes).toContainEqual({
      name: "kubelet",
      hostPath: { path: kubeletDir, type: "Directory" },
    });
    expect(daemon.volumeMounts.map(({ mountPath }) => mountPath)).toEqual(
      expect.arrayContaining([kubeletDir, "/host/etc"]),
    );
  });

  it("replaces the pods when the config changes", async () => {
    const [before, after] = await Promise.all([
      render({ drivers }),
      render({ drivers, config: { logLevel: "debug" } }),
    ]);
    expect(after.pod.volumes).not.toEqual(before.pod.volumes);
    expect(after.pod.volumes[0].configMap.name).toBe(after.objects.ConfigMap.metadata.name);
  });

  it("offers the shipped alert rules, and a PodMonitor that gives the job name they expect", async () => {
    const enabled = { enabled: true };
    const { objects, daemon } = await render({ drivers, podMonitor: enabled, prometheusRule: enabled });
    const alerts = readFileSync(join(projectRoot, "monitoring/alerts.yaml"), "utf8");
    expect(objects.PrometheusRule.spec).toEqual(parse(alerts));

    const { labels } = objects.DaemonSet.spec.template.metadata;
    const monitor = objects.PodMonitor.spec;
    expect(labels).toMatchObject(monitor.selector.matchLabels);
    expect(alerts).toContain(`job="${labels[monitor.jobLabel]}"`);
    expect(monitor.podMetricsEndpoints).toMatchObject([{ port: daemon.ports[0].name, honorLabels: true }]);
  });

  it.each([
    [{ drivers: [] }, /--set drivers=/],
    [{ drivers: driver }, /drivers.*want array/],
    [{ drivers: ["two words"] }, /drivers\/0/],
    [{ fastStart: true }, /'fastStart' not allowed/],
    [{ csi: { polcy: "pod" } }, /'polcy' not allowed/],
    [{ drivers: [{ driver, mode: "keep" }] }, /'mode' not allowed/],
    [{ rules: [{ namespace: ["trial"] }] }, /'namespace' not allowed/],
    [{ nri: { storageClass: "local-path" } }, /'storageClass' not allowed/],
    [{ nri: { limit: "size" } }, /nri serves nothing/],
    [{ config: { limits: { walk: 8 } } }, /'walk' not allowed/],
    [{ config: { kubernetes: { startupTaint: "example.com/new" } } }, /set startupTaint=true/],
    [{ image: { digest: "abc" } }, /digest/],
    [{ kubeletDir: "var/lib/kubelet" }, /kubeletDir/],
    [{ stateDir: "/var/lib/kubelet/volready" }, /must lie outside kubeletDir/],
    [{ config: { kubeletDir: "/data/kubelet" } }, /set the value kubeletDir/],
  ])("refuses %j, and says why", async (values, message) => {
    const refusal = await render({ drivers, ...values }).catch((error) => error.stderr);
    expect(refusal).toMatch(message);
  });
});
