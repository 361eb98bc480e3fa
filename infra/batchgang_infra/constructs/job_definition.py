"""A fleet's job definition. The L2 one has no open node range, which a chosen node count needs."""

from collections.abc import Mapping

from aws_cdk.aws_batch import CfnJobDefinition as Definition
from constructs import Construct

from batchgang_infra.model.fleet_plan import FleetPlan
from batchgang_infra.names import HOST_SYS_PATH, RETIRE_PATH, SCRATCH_PATH, SHARED_PATH
from batchgang_runtime.model.verdict import EXIT_BAD_NODE

# An unlimited stack can crash older NCCL.
_ULIMITS = {"memlock": -1, "stack": 64 * 1024 * 1024, "nofile": 1_024_000}


def job_definition(
    scope: Construct,
    plan: FleetPlan,
    *,
    name: str,
    image: str,
    job_role: str,
    log_group: str,
    variables: Mapping[str, str],
    shared_volume: Definition.VolumesProperty | None,
    shell: bool = False,
) -> Definition:
    scratch = Definition.VolumesHostProperty(source_path=SCRATCH_PATH)
    volumes = {SCRATCH_PATH: Definition.VolumesProperty(name="scratch", host=scratch)}
    if shared_volume:
        volumes[SHARED_PATH] = shared_volume
    if plan.efas:  # the kernel hides EFA's counters from a task's own /sys
        host_sys = Definition.VolumesHostProperty(source_path="/sys")
        volumes[HOST_SYS_PATH] = Definition.VolumesProperty(name="host-sys", host=host_sys)
    if plan.retires_hosts:
        retire = Definition.VolumesHostProperty(source_path=RETIRE_PATH)
        volumes[RETIRE_PATH] = Definition.VolumesProperty(name="retire", host=retire)
    needs = {"VCPU": plan.machine.vcpus, "MEMORY": plan.memory_mib, "GPU": plan.machine.gpus}
    container = Definition.ContainerPropertiesProperty(
        image=image,
        command=["batchgang-node", "--", "true"],  # submitted as it is, it runs only the check
        job_role_arn=job_role,
        enable_execute_command=shell or None,
        environment=[
            Definition.EnvironmentProperty(name=key, value=value)
            for key, value in variables.items()
        ],
        resource_requirements=[
            Definition.ResourceRequirementProperty(type=kind, value=str(amount))
            for kind, amount in needs.items()
            if amount
        ],
        ulimits=[
            Definition.UlimitProperty(name=key, soft_limit=limit, hard_limit=limit)
            for key, limit in _ULIMITS.items()
        ],
        linux_parameters=_linux_parameters(plan),
        volumes=list(volumes.values()),
        mount_points=[
            Definition.MountPointsProperty(
                container_path=path,
                source_volume=volume.name,
                read_only=path == HOST_SYS_PATH or None,
            )
            for path, volume in volumes.items()
        ],
        log_configuration=Definition.LogConfigurationProperty(
            log_driver="awslogs",
            # The default mode drops lines in silence; the runtime copes with a slow reader.
            options={"awslogs-group": log_group, "mode": "blocking"},
        ),
    )
    return Definition(
        scope,
        "JobDefinition",
        job_definition_name=name,
        type="multinode",
        propagate_tags=True,
        retry_strategy=_retry_strategy(),
        timeout=Definition.TimeoutProperty(attempt_duration_seconds=plan.timeout_s)
        if plan.timeout_s
        else None,
        node_properties=Definition.NodePropertiesProperty(
            main_node=0,
            num_nodes=min(plan.config.max_nodes, 2),
            node_range_properties=[
                Definition.NodeRangePropertyProperty(target_nodes="0:", container=container)
            ],
        ),
    )


def _linux_parameters(plan: FleetPlan) -> Definition.LinuxParametersProperty:
    devices = [
        Definition.DeviceProperty(
            host_path=path, container_path=path, permissions=["READ", "WRITE", "MKNOD"]
        )
        for path in plan.devices
    ]
    return Definition.LinuxParametersProperty(
        init_process_enabled=True,
        shared_memory_size=plan.shared_memory_mib,
        devices=devices or None,
    )


def _retry_strategy() -> Definition.RetryStrategyProperty:
    rule = Definition.EvaluateOnExitProperty
    return Definition.RetryStrategyProperty(
        attempts=2,
        evaluate_on_exit=[
            rule(action="RETRY", on_exit_code=str(EXIT_BAD_NODE)),
            rule(action="RETRY", on_status_reason="Host EC2*"),
            # A main container that ECS cannot pull, start or inspect has no exit code. Batch allows
            # no sixth rule.
            rule(action="RETRY", on_reason="Cannot*"),
            rule(action="RETRY", on_reason="DockerTimeoutError*"),
            rule(action="EXIT", on_reason="*"),  # Batch retries whatever no rule matches
        ],
    )
