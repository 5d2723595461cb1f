// Checks custom resources against validators that are generated from their projects' definitions.
import { readFileSync } from "node:fs";
import { parse } from "yaml";

const PACKAGES = { HTTPRoute: "gateway-api", ScaledObject: "keda", PodMonitor: "prometheus-operator" };

/** The validators pass over a field that they do not know, so this notes the fields that they never read. */
function watched(value, path, unread) {
  if (typeof value !== "object" || value === null) return value;
  const copy = Array.isArray(value) ? [] : {};
  for (const [key, field] of Object.entries(value)) {
    const [name, inner] = [`${path}.${key}`, watched(field, `${path}.${key}`, unread)];
    unread.add(name);
    const get = () => {
      unread.delete(name);
      return inner;
    };
    Object.defineProperty(copy, key, { enumerable: true, get });
  }
  return copy;
}

for (const file of process.argv.slice(2)) {
  const resource = parse(readFileSync(file, "utf8"));
  const { apiVersion, kind } = resource;
  if (!(kind in PACKAGES)) {
    console.log(`chart: ${kind} is not checked, since no package has its schema. Give its definition in CRDS.`);
    continue;
  }
  const Model = (await import(`@kubernetes-models/${PACKAGES[kind]}/${apiVersion}/${kind}`))[kind];
  const unread = new Set();
  Model.prototype.validate.call(watched(resource, kind, unread));
  if (unread.size > 0) throw new Error(`unknown fields: ${[...unread].join(", ")}`);
  console.log(`chart: ${kind} fits its schema`);
}
