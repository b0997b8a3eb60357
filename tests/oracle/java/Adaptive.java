import java.util.*;
import org.apache.spark.MapOutputStatistics;
import org.apache.spark.sql.execution.*;
import org.apache.spark.sql.execution.adaptive.ShufflePartitionsUtil;
import scala.Option;
import scala.collection.immutable.Seq;
import scala.jdk.javaapi.CollectionConverters;

/** Returns the start and end of each run that adaptive execution reads, or nothing if it changes nothing. */
@SuppressWarnings("unchecked")
public class Adaptive extends Oracle {
    List<?> answer(String name, List<?> args) {
        List<Option<MapOutputStatistics>> shuffles = new ArrayList<>();
        List<Option<Seq<ShufflePartitionSpec>>> noSkewSplits = new ArrayList<>();
        for (Object sizes : (List<?>) args.get(0)) {
            long[] bytes = ((List<?>) sizes).stream().mapToLong(size -> (Long) size).toArray();
            shuffles.add(Option.apply(new MapOutputStatistics(shuffles.size(), bytes)));
            noSkewSplits.add(Option.empty());
        }
        List<Long> settings = (List<Long>) args.get(1);
        Seq<Seq<ShufflePartitionSpec>> specs = ShufflePartitionsUtil.coalescePartitions(
            CollectionConverters.asScala(shuffles).toList(), CollectionConverters.asScala(noSkewSplits).toList(),
            settings.get(0), integer(settings.get(2)), settings.get(1),
            ShufflePartitionsUtil.coalescePartitions$default$6(), ShufflePartitionsUtil.coalescePartitions$default$7());
        List<Integer> ends = new ArrayList<>();
        if (specs.isEmpty()) return ends;
        for (ShufflePartitionSpec spec : CollectionConverters.asJava(specs.head())) {
            ends.add(((CoalescedPartitionSpec) spec).startReducerIndex());
            ends.add(((CoalescedPartitionSpec) spec).endReducerIndex());
        }
        return ends;
    }
}
