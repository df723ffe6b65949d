// What `volready why` makes of a waiting pod that has no event. test/cluster/why.test.ts runs it against an API server.
import { expect, it } from "vitest";
import { describeWhy } from "../../src/tools/cli/text/why.ts";
import { explainPod } from "../../src/tools/why/explain.ts";

it.each([
  ["has just arrived", 5, "False", /Prepared by: unknown.*Next: +Ask again in 30 s/s],
  ["has waited long for its mounts", 300, "False", /older kubelet.*Next: +Check that the chart's drivers/s],
  [
    "has its mounts, and waits for something else",
    300,
    "True",
    /Prepared by: kubelet.*In the way: +Nothing\./s,
  ],
])("says what is known of a pod that %s", (_, seconds, hasSandbox, answer) => {
  const pod = {
    metadata: { namespace: "shop", name: "db" },
    spec: { nodeName: "one", securityContext: { fsGroup: 2000 } },
    status: {
      phase: "Pending",
      startTime: new Date(Date.now() - seconds * 1000),
      conditions: [{ type: "PodReadyToStartContainers", status: hasSandbox }],
    },
  };
  const volumes = [
    { entry: { name: "data" }, claimName: "data", persistent: { spec: { csi: { driver: "disk.test" } } } },
  ];
  expect(describeWhy(explainPod({ pod, events: [], volumes }))).toMatch(answer);
});
