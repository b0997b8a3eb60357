import java.util.*;
import java.util.concurrent.ConcurrentSkipListMap;
import org.apache.spark.*;
import org.apache.spark.api.java.*;
import org.apache.spark.rdd.*;
import org.apache.spark.scheduler.*;
import scala.Tuple2;
import scala.jdk.javaapi.CollectionConverters;
import scala.reflect.ClassTag;
import scala.reflect.ClassTag$;

/** Builds a pipeline of RDDs, runs it, and tells what Spark made of it. */
@SuppressWarnings("unchecked")
public class Lineage extends Oracle {
    interface Keep extends scala.Function1<Object, Object>, java.io.Serializable {}

    static final ClassTag<Integer> INT = ClassTag$.MODULE$.apply(Integer.class);

    /** The arguments are steps, as spark_lineage.py describes them. So is the answer. */
    List<?> answer(String name, List<?> steps) throws Exception {
        JavaSparkContext context = new JavaSparkContext(SparkContext.getOrCreate(
            new SparkConf().setMaster("local[2]").setAppName("oracle").set("spark.ui.enabled", "false")
                .set("spark.driver.host", "127.0.0.1").set("spark.driver.bindAddress", "127.0.0.1")
                .set("spark.log.level", "ERROR").set("spark.shuffle.reduceLocality.enabled", "false")));
        SortedMap<Integer, Integer> tasks = new ConcurrentSkipListMap<>();
        SparkListener listener = new SparkListener() {
            public void onStageCompleted(SparkListenerStageCompleted event) {
                tasks.put(event.stageInfo().stageId(), event.stageInfo().numTasks());
            }
        };
        context.sc().listenerBus().waitUntilEmpty();
        context.sc().addSparkListener(listener);
        List<JavaPairRDD<Integer, Integer>> built = new ArrayList<>();
        for (Object step : steps) built.add(apply(context, built, ((String) step).split(" ")));
        JavaPairRDD<Integer, Integer> last = built.get(built.size() - 1);
        List<Integer> parents = new ArrayList<>();
        for (int partition = 0; partition < last.getNumPartitions(); partition++) {
            trace(last.rdd(), partition, parents);
            parents.add(-1);
        }
        last.count();
        context.sc().listenerBus().waitUntilEmpty();
        context.sc().removeSparkListener(listener);
        List<Integer> answer = new ArrayList<>(List.of(last.partitioner().isPresent() ? 1 : 0, tasks.size()));
        answer.addAll(tasks.values().stream().sorted().toList());
        answer.addAll(parents);
        return answer;
    }

    /** Follows narrow dependencies to sources and shuffles; adds each one's kind, width and partition. */
    static void trace(RDD<?> rdd, int partition, List<Integer> found) {
        if (rdd.dependencies().isEmpty()) found.addAll(List.of(0, rdd.getNumPartitions(), partition));
        for (Dependency<?> dependency : CollectionConverters.asJava(rdd.dependencies())) {
            if (dependency instanceof NarrowDependency<?> narrow) {
                for (Object parent : CollectionConverters.asJava(narrow.getParents(partition))) {
                    trace(narrow.rdd(), (Integer) parent, found);
                }
            } else {
                found.addAll(List.of(1, dependency.rdd().getNumPartitions(), partition));
            }
        }
    }

    static JavaPairRDD<Integer, Integer> apply(
        JavaSparkContext context, List<JavaPairRDD<Integer, Integer>> built, String[] step
    ) {
        int n = step.length > 1 ? Integer.parseInt(step[1]) : 0;
        JavaPairRDD<Integer, Integer> rdd = built.isEmpty() ? null : built.get(built.size() - 1);
        return switch (step[0]) {
            case "source" -> {
                List<Tuple2<Integer, Integer>> rows = new ArrayList<>();
                for (int key = 0; key < 100; key++) rows.add(new Tuple2<>(key, key));
                yield context.parallelizePairs(rows, n);
            }
            case "again" -> built.get(n);
            case "filter" -> rdd.filter(row -> true);
            case "map" -> rdd.mapPartitionsToPair(rows -> rows);
            case "map_values" -> rdd.mapValues(value -> value);
            case "union" -> rdd.union(built.get(n));
            case "prune" -> JavaPairRDD.fromRDD(
                PartitionPruningRDD.create(rdd.rdd(), (Keep) id -> (Integer) id % n == 0), INT, INT);
            case "between" -> rdd.filterByRange(n, Integer.parseInt(step[2]));
            case "partition" -> rdd.partitionBy(new HashPartitioner(n));
            case "coalesce" -> rdd.coalesce(n);
            case "repartition" -> rdd.repartition(n);
            case "sort" -> rdd.sortByKey(step.length == 2, n);
            case "combine" -> n == 0 ? rdd.reduceByKey((a, b) -> a) : rdd.reduceByKey((a, b) -> a, n);
            case "join" -> rdd.join(built.get(n)).mapValues(Tuple2::_1);
            default -> throw new IllegalArgumentException(step[0]);
        };
    }
}
