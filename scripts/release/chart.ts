import { copyFileSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { parseDocument } from "yaml";
import manifest from "../../package.json" with { type: "json" };
import { checkout } from "./modules.ts";
import { output, staged, write } from "./prefix.ts";
import { tool } from "./tools.ts";

/** With `image`, the chart runs exactly that image by default, so that whoever verifies the chart has verified both. */
export async function packageChart(
  directory: string,
  image?: { repository: string; digest: string },
): Promise<string> {
  const helm = await tool("helm");
  const { version } = manifest;
  // Helm's own name for it is that of the npm package.
  const archive = join(directory, `volready-chart-${version}.tgz`);
  staged((stage) => {
    const chart = join(stage, "volready");
    output("cp", "-r", "--dereference", join(checkout, "charts/volready"), chart);
    const values = parseDocument(readFileSync(join(chart, "values.yaml"), "utf8"));
    for (const [key, value] of Object.entries(image ?? {})) values.setIn(["image", key], value);
    write(join(chart, "values.yaml"), values.toString());
    output(
      helm,
      "package",
      chart,
      `--destination=${stage}`,
      `--version=${version}`,
      `--app-version=${version}`,
    );
    copyFileSync(join(stage, `volready-${version}.tgz`), archive);
  });
  return archive;
}
