// Calls Kueue's own topology-aware scheduling, with no API server.
//
// It reads one problem from standard input: the nodes, and the forms in which to submit one job.
// It writes what Kueue assigns in each form, and the CPU time that this took.
package main

import (
	"context"
	"encoding/json"
	"os"
	"runtime"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	kueue "sigs.k8s.io/kueue/apis/kueue/v1beta2"
	"sigs.k8s.io/kueue/pkg/cache/scheduler"
	"sigs.k8s.io/kueue/pkg/resources"
	"sigs.k8s.io/kueue/pkg/util/tas"
)

// The topology, the flavor and the queue all have this name.
const name = "gpu"

type podSet struct {
	kueue.PodSet
	// What one pod asks for, with CPUs in thousandths.
	Requests resources.Requests
}

type form struct {
	Gates   map[string]bool
	PodSets []podSet
}

type problem struct {
	Levels []kueue.TopologyLevel
	Nodes  []corev1.Node
	Forms  []form
}

type result struct {
	Seconds float64
	// By pod set, the pods on each node. It is nil if Kueue refuses the job.
	Assigned map[kueue.PodSetReference][]tas.TopologyDomainAssignment
}

// emptyAPI stands for an API server that has no local queues and no workloads.
type emptyAPI struct{ client.Client }

func (emptyAPI) List(context.Context, client.ObjectList, ...client.ListOption) error { return nil }

func main() {
	log.SetLogger(logr.Discard())
	var input problem
	check(json.NewDecoder(os.Stdin).Decode(&input))
	cache := cacheOf(input)
	input.Nodes = nil
	var results []result
	for _, each := range input.Forms {
		results = append(results, assign(cache, each))
	}
	check(json.NewEncoder(os.Stdout).Encode(results))
}

// cacheOf is not timed, because a running Kueue keeps its cache up to date between jobs.
func cacheOf(input problem) *scheduler.Cache {
	cache := scheduler.New(emptyAPI{})
	topology := kueue.Topology{Spec: kueue.TopologySpec{Levels: input.Levels}}
	flavor := kueue.ResourceFlavor{Spec: kueue.ResourceFlavorSpec{TopologyName: new(kueue.TopologyReference)}}
	queue := kueue.ClusterQueue{Spec: kueue.ClusterQueueSpec{ResourceGroups: []kueue.ResourceGroup{{
		CoveredResources: []corev1.ResourceName{corev1.ResourceCPU},
		Flavors: []kueue.FlavorQuotas{{
			Name:      name,
			Resources: []kueue.ResourceQuota{{Name: corev1.ResourceCPU, NominalQuota: resource.MustParse("1G")}},
		}},
	}}}}
	topology.Name, flavor.Name, queue.Name, *flavor.Spec.TopologyName = name, name, name, name
	cache.AddOrUpdateTopology(logr.Discard(), &topology)
	cache.AddOrUpdateResourceFlavor(logr.Discard(), &flavor)
	check(cache.AddClusterQueue(context.Background(), &queue))
	for index := range input.Nodes {
		cache.TASCache().SyncNode(&input.Nodes[index])
	}
	return cache
}

// assign does what one cycle of Kueue's scheduler does for a job: it takes a snapshot, and searches it.
func assign(cache *scheduler.Cache, job form) result {
	check(utilfeature.DefaultMutableFeatureGate.SetFromMap(job.Gates))
	var requests scheduler.FlavorTASRequests
	for _, each := range job.PodSets {
		requests = append(requests, scheduler.TASPodSetRequests{
			PodSet: &each.PodSet, SinglePodRequests: each.Requests, Count: each.Count, Flavor: name,
		})
	}
	runtime.GC()
	start := cpuTime()
	snapshot, err := cache.Snapshot(context.Background())
	check(err)
	found := snapshot.ClusterQueue(name).FindTopologyAssignmentsForWorkload(scheduler.WorkloadTASRequests{name: requests})
	outcome := result{Seconds: (cpuTime() - start).Seconds()}
	if found.Failure() == nil {
		outcome.Assigned = map[kueue.PodSetReference][]tas.TopologyDomainAssignment{}
		for set, each := range found {
			outcome.Assigned[set] = each.TopologyAssignment.Domains
		}
	}
	return outcome
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
